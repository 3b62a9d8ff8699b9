"""Each library's training loop with the same settings. They call `turns` with the step count."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch

from tdrl import EpisodicBuffer, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.pipelines import train
from tdrl.training import Run
from tests.benchmarks.suite_env import FlatSuiteTask

FOREVER = 10**8


def paper(algorithm, warmup, **settings):
    if algorithm.startswith("ppo"):  # SB3 cannot refresh advantages
        preset = {"preset": "fast" if "fast" in algorithm else "paper", "refresh_advantages": False}
        return ALGORITHMS["ppo"](steps=FOREVER, eval_every=0, threads=1, **preset | settings)
    if algorithm == "dqn":  # with annealing over; SB3 always clips DQN's gradients
        settings |= {"env": "CartPole-v1", "epsilon_steps": 1, "max_grad_norm": 10}
    settings = {"env": "walker-walk", "steps": FOREVER, "warmup": warmup, **settings}
    if algorithm == "sac-small":
        algorithm, settings = "sac", settings | {"hidden": (128, 128), "batch_size": 128}
    return ALGORITHMS[algorithm](preset="paper", eval_every=0, threads=1, **settings)


def fast(algorithm, warmup, run_dir, rows=0):
    """With `rows`, from a full buffer of that size, which repeats some random episodes."""
    settings = {
        "env": "walker-walk",
        "steps": FOREVER,
        "warmup": warmup,
        "run_dir": run_dir / "run",
    }
    if rows:
        episodes = make_env("walker-walk", action_repeat=2, num_envs=10).rollout(500)
        with EpisodicBuffer(run_dir / "data", rows, env="walker-walk", action_repeat=2) as data:
            for _ in range(rows // episodes.numel()):
                data.extend(episodes)
        settings |= {"buffer": run_dir / "data", "capacity": rows}
    name = algorithm.partition("-")[2]
    return ALGORITHMS[name or "sac"](eval_every=0, preset="fast" if name else "plain", **settings)


def run_tdrl(algorithm, warmup, turns, **settings):
    advance = Run.advance

    def timed(run, batch, **options):
        advance(run, batch, **options)
        turns(run.step)

    Run.advance = timed
    with tempfile.TemporaryDirectory() as folder:
        preset = fast if algorithm.startswith(("cores", "rows")) else paper
        train(preset(algorithm, warmup, run_dir=Path(folder), **settings))


def learn(kind, config, turns, **options):
    env = gymnasium.make(config.env) if "-v" in config.env else FlatSuiteTask(config.env)
    options = {"tau": config.polyak, "policy_kwargs": {"net_arch": list(config.hidden)}, **options}
    model = kind(
        "MlpPolicy",
        env,
        learning_rate=config.lr,
        batch_size=config.batch_size,
        learning_starts=config.warmup,
        train_freq=config.steps_per_batch,
        gradient_steps=round(config.steps_per_batch * config.updates_per_step),
        device="cpu",
        seed=0,
        **options,
    )
    model.learn(FOREVER, callback=lambda *_: turns(model.num_timesteps) or True)


def run_sb3(algorithm, warmup, turns):
    import sb3_contrib
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecNormalize

    config = paper(algorithm, warmup)
    if algorithm.startswith("ppo"):
        envs = VecNormalize(make_vec_env(config.default_env, config.num_envs))
        sizes = {"n_steps": config.steps_per_batch, "batch_size": config.batch_size}
        model = sb3.PPO("MlpPolicy", envs, config.lr, n_epochs=config.epochs, device="cpu", **sizes)
        model.learn(FOREVER, callback=lambda *_: turns(model.num_timesteps) or True)
    elif algorithm.startswith("sac"):
        learn(sb3.SAC, config, turns)
    elif algorithm == "td3":
        learn(sb3.TD3, config, turns, action_noise=NormalActionNoise(np.zeros(6), np.full(6, 0.1)))
    elif algorithm == "tqc":
        layers = {"pi": list(config.hidden), "qf": list(config.critic_hidden)}
        networks = {
            "net_arch": layers,
            "n_critics": config.critics,
            "n_quantiles": config.quantiles,
        }
        learn(sb3_contrib.TQC, config, turns, policy_kwargs=networks)
    else:
        epsilon = {"exploration_fraction": 1 / FOREVER, "exploration_final_eps": config.epsilon_end}
        learn(sb3.DQN, config, turns, tau=1.0, target_update_interval=10_000, **epsilon)


def run_sbx(algorithm, warmup, turns):
    import sbx

    learn(sbx.SAC, paper(algorithm, warmup), turns)


def run_torchrl(algorithm, warmup, turns):
    """SAC from stock parts, eager, as TorchRL's own examples assemble it."""
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import data, envs, modules, objectives
    from torchrl.collectors import Collector

    env = envs.TransformedEnv(envs.DMControlEnv("walker", "walk"))
    env.append_transform(
        envs.CatTensors(
            ["orientations", "height", "velocity"], "observation", unsqueeze_if_oor=True
        )
    )
    env.append_transform(envs.DoubleToFloat())

    def mlp(inputs, outputs):
        return modules.MLP(inputs, outputs, num_cells=[256, 256], activation_class=torch.nn.ReLU)

    net = torch.nn.Sequential(mlp(24, 12), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
    )
    critics = [modules.ValueOperator(mlp(30, 1), ["observation", "action"]) for _ in range(2)]
    loss = objectives.SACLoss(actor, critics, loss_function="l2")
    updater, optimizer = (
        objectives.SoftUpdate(loss, tau=0.005),
        torch.optim.Adam(loss.parameters(), 3e-4),
    )
    buffer = data.TensorDictReplayBuffer(storage=data.LazyMemmapStorage(10**6), batch_size=256)
    collector = Collector(
        env,
        actor,
        frames_per_batch=1,
        init_random_frames=warmup,
        auto_register_policy_transforms=False,
    )
    for step, batch in enumerate(collector, 1):
        buffer.extend(batch)
        if step > warmup:
            terms = loss(buffer.sample())
            optimizer.zero_grad()
            (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
            optimizer.step()
            updater.step()
        turns(step)


def run_products(algorithm, warmup, turns):
    """Only the matrix products that one SAC update needs, dense, by torch."""

    def network(sizes, forward, to_weights, to_inputs):
        shapes = []
        for layer, (i, o) in enumerate(itertools.pairwise(sizes)):
            backward = to_inputs + (to_weights if layer else 0)
            shapes += (
                [(256, i, o)] * forward + [(i, 256, o)] * to_weights + [(256, o, i)] * backward
            )
        return shapes

    shapes = network([24, 256, 256, 12], 2, 1, 0) + 2 * network([30, 256, 256, 1], 3, 1, 1)
    operands = [(torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)) for m, k, n in shapes]
    for step in itertools.count(warmup + 1):
        for left, right, out in operands:
            torch.mm(left, right, out=out)
        turns(step)


CONTENDERS = {
    "tdrl": run_tdrl,
    "two-cores": run_tdrl,
    "one-core": run_tdrl,
    "1M": partial(run_tdrl, rows=1_000_000),
    "100k": partial(run_tdrl, rows=100_000),
    "sb3": run_sb3,
    "sbx": run_sbx,
    "torchrl": run_torchrl,
    "products": run_products,
}
