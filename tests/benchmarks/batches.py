"""Large batches and EnvPool.

    python -m tests.benchmarks.batches growth | cartpole | frames
    python -m tests.benchmarks.batches learn ppo | sac | vmas [STEPS]

The first three measure speed, so run them on a quiet machine. Rates leave out the start-up and the
first rollout, in which tdrl compiles.
"""

import contextlib
import io
import json
import resource
import sys
import tempfile
import time

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import tdrl

LENGTH, HIDDEN = 200, (64, 64)
QUIET = {"video": False, "eval_every": 0, "checkpoint_every": 0}


class Pendulums:
    """Gymnasium's pendulum in torch. Episodes are out of step, so every step resets some."""

    def __init__(self, count, device="cpu"):
        self.ranges = torch.tensor([torch.pi, 1], device=device)
        self.state = self.draw(count)
        self.time = torch.arange(count, device=device) % LENGTH

    def draw(self, count):
        return (torch.rand(count, 2, device=self.ranges.device) * 2 - 1) * self.ranges

    def reset(self, chosen):
        self.state = torch.where(chosen[:, None], self.draw(len(chosen)), self.state)
        self.time = self.time * ~chosen
        return self.observe()

    def observe(self):
        angle, speed = self.state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed], 1)

    def step(self, action):
        (angle, speed), torque = self.state.unbind(1), 2 * action[:, 0].clamp(-1, 1)
        error = (angle + torch.pi) % (2 * torch.pi) - torch.pi
        reward = -(error**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state, self.time = torch.stack([angle + 0.05 * speed, speed], 1), self.time + 1
        return self.observe(), reward, self.time >= LENGTH


class PendulumEnv(EnvBase):
    def __init__(self, num_envs=4096, staggered=True, device=None):
        super().__init__(batch_size=(num_envs,), device=device)
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        self.observation_spec = Composite(observation=Unbounded((num_envs, 3)), shape=(num_envs,))
        self.action_spec = Bounded(-1, 1, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=(num_envs,))
        self.staggered = staggered

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **_):
        if tensordict is None or "_reset" not in tensordict:
            self.sim = Pendulums(self.batch_size[0], self.device or "cpu")
            self.sim.time *= self.staggered
        else:
            self.sim.reset(tensordict["_reset"][:, 0])
        return TensorDict({"observation": self.sim.observe()}, self.batch_size)

    def _step(self, tensordict):
        observation, reward, done = self.sim.step(tensordict["action"])
        flags = {"done": done, "truncated": done.clone(), "terminated": torch.zeros_like(done)}
        columns = {key: value[:, None] for key, value in (flags | {"reward": reward}).items()}
        return TensorDict(columns | {"observation": observation}, self.batch_size)


def train(algorithm, **settings):
    """Return the rows of a run's metrics."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = tdrl.train(algorithm, run_dir=folder, **settings)
        return [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]


def rate(rows, skip=1):
    return (rows[-1]["step"] - rows[skip]["step"]) / (rows[-1]["time"] - rows[skip]["time"])


def tdrl_ppo(envs, length, epochs, batch, rollouts, **env):
    settings = {"num_envs": envs, "steps_per_batch": length, "epochs": epochs, "batch_size": batch}
    settings |= {"hidden": HIDDEN, "refresh_advantages": False, "eval_episodes": 0}
    return rate(train("ppo", steps=(rollouts + 2) * envs * length, **settings, **env, **QUIET))


def tdrl_pendulums(envs, length, epochs, batch, rollouts):
    return tdrl_ppo(envs, length, epochs, batch, rollouts, env=lambda: PendulumEnv(envs))


class RslPendulums:
    """The pendulums as rsl_rl takes an env."""

    num_actions, max_episode_length, device, cfg = 1, LENGTH, "cpu", None

    def __init__(self, num_envs):
        self.num_envs, self.sim = num_envs, Pendulums(num_envs)

    def get_observations(self):
        return TensorDict({"policy": self.sim.observe()}, [self.num_envs])

    def step(self, actions):
        _, reward, done = self.sim.step(actions)
        observed = TensorDict({"policy": self.sim.reset(done)}, [self.num_envs])
        return observed, reward, done, {"time_outs": done}


def sb3_pendulums(envs):
    """The pendulums as Stable-Baselines3 takes an env."""
    from stable_baselines3.common.vec_env import VecEnv

    sim = Pendulums(envs)

    class Env(VecEnv):
        close = set_attr = env_method = env_is_wrapped = lambda *_, **__: [False]

        def get_attr(self, name, indices=None):
            return [None] * envs

        def reset(self):
            return sim.observe().numpy()

        def step_async(self, actions):
            self.actions = torch.from_numpy(actions)

        def step_wait(self):
            last, reward, done = sim.step(self.actions)
            infos, last = [{} for _ in range(envs)], last.numpy()
            for index in np.flatnonzero(done):
                infos[index] |= {"terminal_observation": last[index], "TimeLimit.truncated": True}
            return sim.reset(done).numpy(), reward.numpy(), done.numpy(), infos

    return Env(envs, gymnasium.spaces.Box(-8, 8, (3,)), gymnasium.spaces.Box(-1, 1, (1,)))


def growth():
    """Seconds per rollout, and the peak memory in MB, which grows with each larger batch."""
    results = {}
    for envs in (256, 1024, 4096):
        results[f"seconds at {envs}"] = envs * 16 / tdrl_pendulums(envs, 16, 4, envs // 2, 4)
        results[f"MB at {envs}"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return results


def cartpole(steps=40_000, seed=11):
    """`fast` SAC with its evaluations: frames per second after the first 4,000, and the return."""
    results = {}
    for simulator in ("default", "envpool"):
        settings = {"simulator": simulator, "steps": int(steps), "seed": int(seed), "video": False}
        rows = train("sac", env="cartpole-swingup", **settings)
        results |= {simulator: rate(rows, 3), f"{simulator} return": rows[-1]["eval/return"]}
    return results


def frames(count=2000):
    """CPU microseconds per frame of cartpole, for 4 envs: the least of five tries."""
    from tdrl.envs.simulators.mujoco_setup import import_suite

    def alone():
        envs = [import_suite().load("cartpole", "swingup") for _ in range(4)]
        return lambda: [env.step(np.zeros(1)) for env in envs], 4

    def ours(repeat, **options):
        env = tdrl.make_env("cartpole-swingup", 0, num_envs=4, action_repeat=repeat, **options)
        state = env.reset().set("action", torch.zeros(4, 1))
        return lambda: env.step_and_maybe_reset(state.copy()), 4 * repeat

    contenders = {"dm_control": alone(), "tdrl": ours(1), "tdrl, repeat 2": ours(2)}
    contenders["envpool, repeat 2"] = ours(2, simulator="envpool")
    results = dict.fromkeys(contenders, np.inf)
    for _ in range(5):
        for name, (step, size) in contenders.items():
            started = time.process_time()
            for _ in range(count // size):
                step()
            results[name] = min(results[name], (time.process_time() - started) / count * 1e6)
    return results


def vmas_navigation():
    from torchrl.envs import VmasEnv

    return VmasEnv("navigation", num_envs=256, n_agents=2)


def learn(what, steps=None, seed=11):
    """Train with nothing but the env and `fast`, and list the evaluations."""
    settings = {"env": lambda: PendulumEnv(staggered=False)}
    if what == "vmas":
        settings = {"env": vmas_navigation, "max_episode_steps": 100, "steps": 300_000}
    settings |= {"steps": int(steps)} if steps else {}
    algorithm = "sac" if what == "sac" else "ppo"
    rows = train(algorithm, seed=int(seed), video=False, eval_episodes=50, **settings)
    returns = {row["step"]: row["eval/return"] for row in rows if "eval/return" in row}
    seen = [row["train/return"] for row in rows if "train/return" in row]
    return {
        "first episodes": seen[0],
        "last episodes": seen[-1],
        **returns,
        "seconds": rows[-1]["time"],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    command, *arguments = sys.argv[1:]
    print(command, {key: round(x, 3) for key, x in globals()[command](*arguments).items()})
