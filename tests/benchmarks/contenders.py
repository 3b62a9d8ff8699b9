"""Each library's training loop on a case. They call `turns` with the step count.

Each imports its own library, since RLtools runs in an environment without torch.
"""

import contextlib
import io
import itertools
import tempfile
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np

from tests.benchmarks.cases import TORCH_PENDULUMS
from tests.benchmarks.suite_env import FlatSuiteTask

FOREVER = 10**8
CAPACITY = 10**6


def shared(case):
    return SimpleNamespace(**{"her": False, "capacity": CAPACITY} | case.settings)


def make(env):
    return gymnasium.make(env) if "-v" in env else FlatSuiteTask(env)


def run_tdrl(case, turns):
    import tdrl

    quiet = {"eval_every": 0, "log_every": case.turn, "callbacks": [lambda row: turns(row["step"])]}
    settings = {"preset": "paper", "steps": FOREVER, "threads": 1} | case.settings | case.ours
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        tdrl.train(case.algorithm, run_dir=folder, **settings | quiet)


def run_rltools(case, turns):
    """With its defaults but for the sizes. It always makes one update after each step."""
    import rltools

    def env():
        pendulum = gymnasium.make(s.env)  # whose step clips the torque, so any range costs alike
        pendulum.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        return pendulum

    s = shared(case)
    options = {"ACTOR_HIDDEN_DIM": s.hidden[0], "CRITIC_HIDDEN_DIM": s.hidden[0]}
    options |= {"enable_evaluation": False, "STEP_LIMIT": CAPACITY}
    if case.algorithm == "sac":
        options |= {"ACTOR_BATCH_SIZE": s.batch_size, "CRITIC_BATCH_SIZE": s.batch_size}
        module, steps = rltools.SAC(env, interface_name=f"w{s.hidden[0]}", **options), 1
    else:
        options |= {
            "N_ENVIRONMENTS": s.num_envs,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": s.steps_per_batch,
        }
        options |= {"N_ENVIRONMENTS": s.num_envs, "N_EPOCHS": s.epochs, "BATCH_SIZE": s.batch_size}
        module = rltools.PPO(env, interface_name=f"n{s.num_envs}", **options)
        steps = s.num_envs * s.steps_per_batch
    state = module.State(0)
    for step in itertools.count(steps, steps):
        state.step()
        turns(step)


def off_policy_model(kind, case, **options):
    s = shared(case)
    env = make(s.env)
    policy = "CnnPolicy" if len(env.observation_space.shape or ()) == 3 else "MlpPolicy"
    return kind(
        "MultiInputPolicy" if s.her else policy,
        env,
        learning_rate=s.lr,
        buffer_size=s.capacity,
        batch_size=s.batch_size,
        learning_starts=s.warmup,
        train_freq=s.steps_per_batch,
        gradient_steps=round(s.steps_per_batch * s.updates_per_step),
        device="cpu",
        seed=0,
        **{"policy_kwargs": {"net_arch": list(s.hidden)}} | options,
    )


def learn(model, turns):
    model.learn(FOREVER, callback=lambda *_: turns(model.num_timesteps) or True)


def run_sb3(case, turns):
    import stable_baselines3 as sb3
    from sb3_contrib import TQC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecNormalize

    from tests.benchmarks.batches import sb3_pendulums

    s = shared(case)
    if case.algorithm == "ppo":
        is_batch = s.env == TORCH_PENDULUMS
        envs = sb3_pendulums(s.num_envs) if is_batch else make_vec_env(s.env, s.num_envs)
        sizes = {"n_steps": s.steps_per_batch, "batch_size": s.batch_size, "n_epochs": s.epochs}
        model = sb3.PPO("MlpPolicy", VecNormalize(envs), s.lr, device="cpu", **sizes)
    elif case.algorithm == "sac":
        replay = sb3.HerReplayBuffer if s.her else None
        model = off_policy_model(sb3.SAC, case, replay_buffer_class=replay)
    elif case.algorithm == "td3":
        noise = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
        model = off_policy_model(sb3.TD3, case, action_noise=noise)
    elif case.algorithm == "tqc":
        networks = {"net_arch": {"pi": list(s.hidden), "qf": [512] * 3}, "n_critics": 5}
        model = off_policy_model(TQC, case, policy_kwargs=networks)
    else:
        options = {"exploration_fraction": 1 / FOREVER, "exploration_final_eps": 0.1}
        options |= {"policy_kwargs": None} if "Pictures" in s.env else {}  # its own network
        model = off_policy_model(sb3.DQN, case, **options)
    learn(model, turns)


def run_sbx(case, turns):
    import sbx

    learn(off_policy_model(sbx.SAC, case), turns)


def run_rsl_rl(case, turns):
    from rsl_rl.runners import OnPolicyRunner

    from tests.benchmarks.batches import RslPendulums

    s = shared(case)
    rollout = s.num_envs * s.steps_per_batch
    model = {"class_name": "MLPModel", "hidden_dims": s.hidden, "activation": "tanh"}
    model["obs_normalization"] = True
    algorithm = {"class_name": "PPO", "num_learning_epochs": s.epochs, "schedule": "fixed"}
    config = {
        "num_steps_per_env": s.steps_per_batch,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": algorithm | {"num_mini_batches": rollout // s.batch_size},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(RslPendulums(s.num_envs), config)
        for step in itertools.count(rollout, rollout):
            runner.learn(1)
            turns(step)


def run_torchrl(case, turns, compiled=False, device="cpu"):
    """SAC from stock parts, as TorchRL's own examples assemble and compile it."""
    import torch
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import data, envs, modules, objectives
    from torchrl.collectors import Collector

    def mlp(inputs, outputs):
        return modules.MLP(inputs, outputs, num_cells=s.hidden, activation_class=torch.nn.ReLU)

    def update(sample):
        terms = loss(sample)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()

    s = shared(case)
    env = envs.GymEnv(s.env)
    sees, acts = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    net = torch.nn.Sequential(mlp(sees, 2 * acts), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
    )
    keys = ["observation", "action"]
    critics = [modules.ValueOperator(mlp(sees + acts, 1), keys) for _ in range(2)]
    loss = objectives.SACLoss(actor.to(device), [c.to(device) for c in critics], loss_function="l2")
    loss.make_value_estimator()
    updater = objectives.SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters(), s.lr)
    storage = data.LazyTensorStorage(CAPACITY, device=device)
    buffer = data.TensorDictReplayBuffer(storage=storage, batch_size=s.batch_size)
    options = {"init_random_frames": s.warmup, "auto_register_policy_transforms": False}
    options |= {} if device == "cpu" else {"policy_device": device, "env_device": "cpu"}
    collector = Collector(env, actor, frames_per_batch=s.steps_per_batch, **options)
    update = torch.compile(update) if compiled else update
    for step, batch in enumerate(collector, 1):
        buffer.extend(batch)
        if step > s.warmup:
            update(buffer.sample())
        turns(step)


CONTENDERS = {
    "tdrl": ("tdrl", run_tdrl),
    "rltools": ("RLtools", run_rltools),
    "sb3": ("Stable-Baselines3", run_sb3),
    "sbx": ("SBX", run_sbx),
    "rsl_rl": ("rsl_rl", run_rsl_rl),
    "torchrl": ("TorchRL, eager", run_torchrl),
    "compile": ("TorchRL with torch.compile", partial(run_torchrl, compiled=True)),
}
