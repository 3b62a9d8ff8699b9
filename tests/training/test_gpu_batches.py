"""Batches of envs on a simulated GPU give the CPU's results, and keep their entries there."""

import json
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

import tdrl
from tdrl.modules.networks.normalizer import ObservationNormalizer
from tdrl.protocols import Observer
from tests.benchmarks.gpu import HostNumbers, distance
from tests.helpers import python, same, small_config

ENVS, WIDTH, STEPS = 64, 16, 4  # an entry is wider than all flags and rewards of a step together


class Drift:
    """Points that actions push. Some episodes terminate, and the others reach a time limit."""

    def __init__(self, device):
        self.starts = torch.linspace(-1, 1, ENVS * WIDTH).reshape(ENVS, WIDTH).to(device)
        self.lengths = (2 + torch.arange(ENVS) % 5).to(device)
        self.state, self.time = self.starts.clone(), torch.zeros_like(self.lengths)

    def reset(self, chosen):
        self.state = torch.where(chosen[:, None], self.starts, self.state)
        self.time = self.time * ~chosen

    def step(self, action):
        self.state += action.reshape(ENVS, -1)[:, :WIDTH] / 4  # in place, as simulators do
        self.time = self.time + 1
        done = self.time >= self.lengths
        return -self.state.square().mean(1), done & (self.lengths < 4), done


class Native(EnvBase):
    """`Drift` with several kinds of entries, or with `pixels` an image."""

    def __init__(self, device="cpu", actions="box", pixels=False):
        super().__init__(batch_size=(ENVS,), device=device)
        seen = {key: Unbounded((ENVS, WIDTH)) for key in ("state", "critic")}
        seen["clock"] = Unbounded((ENVS, 1), dtype=torch.float64)
        seen["phase"] = Categorical(3, (ENVS,))
        if pixels:
            seen["pixels"] = Bounded(0, 255, (ENVS, 6, 6, 3), dtype=torch.uint8)
        if actions == "masked":
            seen["action_mask"] = Binary(shape=(ENVS, WIDTH), dtype=torch.bool)
        self.observation_spec = Composite(seen, shape=(ENVS,))
        self.action_spec = {
            "box": Bounded(-0.5, 1, (ENVS, WIDTH)),
            "masked": Categorical(WIDTH, (ENVS,)),
            "parts": MultiCategorical([2] * WIDTH, (ENVS, WIDTH)),
        }[actions]
        self.reward_spec = Unbounded((ENVS, 1))
        flag = Categorical(2, (ENVS, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, shape=(ENVS,))
        self.sim = Drift(device)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **_):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self.sim.reset(self.sim.time >= 0 if chosen is None else chosen[:, 0])
        return self._observe()

    def _step(self, tensordict):
        outcome = (column[:, None] for column in self.sim.step(tensordict["action"]))
        names = "reward", "terminated", "done"
        return self._observe().update(dict(zip(names, outcome, strict=True)))

    def _observe(self):
        state, time = self.sim.state, self.sim.time
        seen = {"state": state, "critic": state * 2, "clock": time[:, None].double()}
        pixels = (state.sigmoid() * 255).repeat(1, 7)[:, :108].reshape(ENVS, 6, 6, 3)
        seen |= {"phase": time % 3, "pixels": pixels.byte()}
        seen["action_mask"] = state >= state.mean(1, keepdim=True)
        return TensorDict(seen, [ENVS]).select(*self.observation_spec.keys())


class Lab(gymnasium.Env):
    """`Drift` with Isaac Lab's interface."""

    def __init__(self, device="cpu", final=False):
        self.num_envs, self.device, self.final, self.sim = ENVS, device, final, Drift(device)
        vector = spaces.Box(-np.inf, np.inf, (WIDTH,))
        self.single_observation_space = spaces.Dict({"policy": vector, "critic": vector})
        self.single_action_space = spaces.Box(-0.5, 1, (WIDTH,))
        self.observation_space = batch_space(self.single_observation_space, ENVS)
        self.action_space = batch_space(self.single_action_space, ENVS)

    def reset(self, seed=None, options=None):
        self.sim.reset(self.sim.time >= 0)
        return self._observe(), {}

    def step(self, action):
        reward, terminated, done = self.sim.step(action)
        info = {"final_obs": self._observe()} if self.final else {}
        self.sim.reset(done)
        return self._observe(), reward, terminated, done & ~terminated, info

    def _observe(self):
        return {"policy": self.sim.state, "critic": self.sim.state * 2}


class Reading(Observer):
    """Keeps the devices of the batches, and how many numbers the last whole turn has read."""

    def __init__(self, sizes):
        self.sizes, self.devices, self.numbers = sizes, set(), None

    def on_batch(self, run, batch):
        self.devices |= {value.device.type for value in batch.values(True, True)}

    def on_step(self, run):
        self.numbers = sum(self.sizes)
        self.sizes.clear()


PPO = {"epochs": 1, "batch_size": 128}
RUNS = {
    "ppo": ("ppo", Native, PPO),
    "ppo on images": ("ppo", partial(Native, pixels=True), PPO | {"frame_stack": 2}),
    "ppo on Lab": ("ppo", Lab, PPO),
    "sac": ("sac", Native, {"warmup": ENVS * STEPS, "updates_per_step": 0.01, "capacity": 20_000}),
}
RUNS["sac"][2]["task_rules"] = False  # they measure a batch only on the CPU


def trained(algorithm, env, settings, device, folder, *observers):
    settings = settings | {"steps": 2 * ENVS * STEPS, "steps_per_batch": STEPS, "learner": "eager"}
    settings |= {"privileged": ("critic",), "eval_episodes": 0, "hidden": (8,), "device": device}
    config = small_config(algorithm, env=partial(env, device), run_dir=folder, **settings)
    return tdrl.train(config, observers=observers).path


def check_steps(gpu):
    """Every entry of every step is the CPU's, with whatever the engine adds to a simulator."""
    cases = [
        (partial(Native, pixels=True), {"frame_stack": 3, "action_repeat": 2}),
        (partial(Native, actions="masked"), {"max_episode_steps": 3}),
        (partial(Native, actions="parts"), {"privileged": ["critic"]}),
        (partial(Lab, final=True), {}),
    ]
    for make, options in cases:
        on_cpu, on_gpu = (tdrl.make_env(make(each), 0, **options) for each in ("cpu", gpu))
        states = [on_cpu.reset(), on_gpu.to(gpu).reset()]
        assert torch.is_tensor(on_gpu.episodes.entries[on_gpu.spaces.keys[0]])
        for _ in range(4):
            action = on_cpu.rand_action(states[0])["action"]
            action = action * 3 if action.is_floating_point() else action  # past the bounds
            expected, states[0] = on_cpu.step_and_maybe_reset(states[0].set("action", action))
            found, states[1] = on_gpu.step_and_maybe_reset(states[1].set("action", action.to(gpu)))
            assert {value.device.type for value in found.values(True, True)} == {gpu}
            assert same(expected, found.cpu())


def check_faults(gpu):
    env = tdrl.make_env(native := Native(gpu), 0).to(gpu)
    with pytest.raises(tdrl.TdrlError, match="action that is not finite"):
        env.step(env.reset().set("action", torch.full((ENVS, WIDTH), torch.nan)))
    native.sim.starts[5, 2] = torch.inf
    with pytest.raises(tdrl.TdrlError, match=r"Env 5 of the batch .* holds inf"):
        env.reset()


def check_statistics(gpu):
    steps = torch.randn(3, 40, 8, 2, generator=torch.Generator().manual_seed(0))
    steps[2, 5, 0, 0] = 1e9
    on_cpu, on_gpu = (ObservationNormalizer(2, damp_spikes=True).to(each) for each in ("cpu", gpu))
    for batch in steps:
        on_cpu.update(batch), on_gpu.update(batch.to(gpu))
    assert on_gpu.moments[0].tolist() == [959, 960]
    torch.testing.assert_close(on_gpu.moments, on_cpu.moments, rtol=1e-10, atol=1e-10)
    assert on_gpu.extremes.equal(on_cpu.extremes)


def simulate():
    from tests import simulated_gpu

    gpu, found = simulated_gpu.NAME, {"gaps": {}}
    check_steps(gpu), check_faults(gpu), check_statistics(gpu)
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            with HostNumbers():
                runs = [trained(*run, each, Path(folder, each)) for each in (gpu, "cpu")]
            found["gaps"][name] = distance(*runs)
            if name != "sac":  # its buffer is on disk
                reading = Reading(simulated_gpu.sizes_read)
                trained(*run, gpu, Path(folder, "counted"), reading)
                found[name] = sorted(reading.devices), reading.numbers / (ENVS * STEPS)
    print(json.dumps(found))


@pytest.mark.slow
def test_a_batch_of_envs_stays_on_its_gpu_and_gives_the_cpus_results():
    code = "from tests.training.test_gpu_batches import simulate; simulate()"
    found = json.loads(python("-c", code)[0].splitlines()[-1])
    assert found.pop("gaps") == pytest.approx(dict.fromkeys(RUNS, 0), abs=1e-5)
    for name, (devices, numbers_per_step) in found.items():
        assert devices == ["cudasim"] and numbers_per_step < WIDTH, name
