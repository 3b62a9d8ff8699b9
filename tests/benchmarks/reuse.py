"""The runs behind docs/reuse.md.

    uv run python -m tests.benchmarks.reuse mass offline demonstrations bits maze
    uv run python -m tests.benchmarks.reuse speed --seeds 0

Finished runs are read, not repeated.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
import torch
from tensordict import TensorDict

import tdrl
from tdrl.observers.metrics import read_metrics
from tests.goal_envs import BitFlip

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
CAR = "MountainCarContinuous-v0"


def pendulum(mass=1.0):
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.m = mass
    return env


PENDULUM = {"env": "tests.benchmarks.reuse:pendulum", "eval_episodes": 10}


def train(algorithm, folder, **settings):
    if not (folder / "curves.png").exists():
        again = {"resume": folder, "steps": settings["steps"]}
        where = again if folder.exists() else {"run_dir": folder, **settings}
        tdrl.train(algorithm, video=False, **where)
    return folder


def curve(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    return {row["step"]: round(row["eval/return"], 1) for row in rows if "eval/return" in row}


def success(folder, env, episodes=50):
    """The share of new episodes in which the final policy reaches its goal."""
    policy, reached = tdrl.load_policy(folder), 0
    for seed in range(10_000, 10_000 + episodes):
        observation, done, solved = env.reset(seed=seed)[0], False, False
        while not (done or solved):
            observation, _, terminated, truncated, info = env.step(policy.act(observation))
            done, solved = terminated or truncated, info.get("success", terminated)
        reached += solved
    return reached / episodes


def source(root, seed):
    settings = PENDULUM | {"steps": 8_000, "eval_every": 0, "seed": seed}
    return train("sac", root / f"source-{seed}", **settings)


def mass(root, seed):
    heavy = PENDULUM | {"env_kwargs": {"mass": 1.3}, "seed": seed + 100, "log_every": 500}
    new = train("sac", root / f"heavy-{seed}", steps=9_000, eval_every=1_000, **heavy)
    heavy |= {"init": source(root, seed), "steps": 4_000, "eval_every": 500}
    return {"new": curve(new), "init": curve(train("sac", root / f"tuned-{seed}", **heavy))}


def offline(root, seed):
    data = PENDULUM | {"buffer": source(root, seed), "seed": seed}
    iql = train("iql", root / f"iql-{seed}", steps=6_000, eval_every=0, **data)
    online = {"init": iql, "steps": 10_000, "eval_every": 500, "log_every": 500}
    return {"iql": curve(iql), "sac": curve(train("sac", root / f"online-{seed}", **data | online))}


def demonstrate(folder, seed, episodes=20):
    """Record a noisy controller that pushes the way in which the car moves."""
    env, generator = tdrl.make_env(CAR, seed), torch.Generator().manual_seed(seed)

    def push(step: TensorDict):
        noise = 0.2 * torch.randn(1, generator=generator)
        return step.set("action", (0.8 * step["observation"][1:].sign() + noise).clamp(-1, 1))

    with tdrl.EpisodicBuffer(folder, 30_000, env=CAR, drop=["is_init"]) as buffer:
        for _ in range(episodes):
            buffer.add_episode(env.rollout(1000, push))


def demonstrations(root, seed):
    if not (data := root / f"demonstrations-{seed}").exists():
        demonstrate(data, seed)
    settings = {"env": CAR, "steps": 5_000, "eval_episodes": 0, "seed": seed}
    runs = {
        "with": train("sac", root / f"with-{seed}", buffer=data, buffer_share=0.5, **settings),
        "without": train("sac", root / f"without-{seed}", **settings),
    }
    return {name: success(run, gymnasium.make(CAR), 10) for name, run in runs.items()}


def bits(root, seed):
    settings = {"env": "tests.goal_envs:BitFlip", "steps": 40_000, "eval_episodes": 0, "seed": seed}
    settings |= {"her": True, "n_step": 1, "discount": 0.9}
    return success(train("dqn", root / f"bits-{seed}", **settings), BitFlip())


def maze(root, seed):
    settings = {"env": MAZE, "her": True, "steps": 12_000, "eval_episodes": 0, "seed": seed}
    return success(train("sac", root / f"maze-{seed}", **settings), gymnasium.make(MAZE))


def speed(root, seed, warmup=700):
    """Steps per CPU second on PointMaze_UMaze while learning, at Stable-Baselines3's defaults."""
    from stable_baselines3 import SAC, HerReplayBuffer

    torch.set_num_threads(1)
    options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": warmup, "seed": seed}
    theirs = SAC("MultiInputPolicy", gymnasium.make(MAZE), device="cpu", **options)
    theirs.learn(warmup + 20)
    start = time.process_time()
    theirs.learn(300, reset_num_timesteps=False)
    rates = {"Stable-Baselines3": 300 / (time.process_time() - start)}

    settings = {"env": MAZE, "her": True, "preset": "paper", "warmup": warmup, "seed": seed}
    settings |= {"steps": 1_600, "log_every": 800, "eval_episodes": 0, "video": False}
    times = []
    with tempfile.TemporaryDirectory() as folder:
        clock = [lambda row: times.append(time.process_time())]
        tdrl.train("sac", run_dir=folder, callbacks=clock, **settings)
    rates["tdrl"] = 800 / (times[1] - times[0])
    return {name: round(rate) for name, rate in rates.items()}


def main():
    cases = {case.__name__: case for case in (mass, offline, demonstrations, bits, maze, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=cases)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--root", type=Path, default=Path("runs/reuse"))
    options = parser.parse_args()
    for name in options.names:
        for seed in options.seeds:
            print(f"RESULT {name}, seed {seed}: {cases[name](options.root, seed)}", flush=True)


if __name__ == "__main__":
    main()
