"""Learning runs for fine-tuning, demonstrations and hindsight goals.

    uv run python -m tests.benchmarks.reuse mass offline demonstrations bits maze fetch

Finished runs are read, not repeated.
"""

import argparse
from pathlib import Path

import gymnasium
import torch
from tensordict import TensorDict

import tdrl
from tdrl.observers.metrics import read_metrics
from tests.goal_envs import BitFlip

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
FETCH = "gymnasium_robotics:FetchReach-v4"
PENDULUM = {"env": "Pendulum-v1", "eval_episodes": 10}
COURSE = "tests.benchmarks.reuse:course"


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


def cheetah(mass=1.0):
    env = gymnasium.make("HalfCheetah-v5")
    env.unwrapped.model.body_mass[:] *= mass
    env.unwrapped.model.body_inertia[:] *= mass
    return env


def mass(root, seed):
    light = {"env": "tests.benchmarks.reuse:cheetah", "steps": 30_000, "eval_episodes": 5}
    first = train("sac", root / f"light-{seed}", seed=seed, eval_every=0, **light)
    heavy = light | {"env_kwargs": {"mass": 1.3}, "seed": seed + 100}
    new = train("sac", root / f"heavy-{seed}", eval_every=0, **heavy)
    heavy |= {"init": first, "steps": 10_000, "eval_every": 2_000}
    return {"new": curve(new), "init": curve(train("sac", root / f"tuned-{seed}", **heavy))}


def offline(root, seed):
    data = PENDULUM | {"buffer": source(root, seed), "seed": seed}
    iql = train("iql", root / f"iql-{seed}", steps=6_000, eval_every=0, **data)
    online = {"init": iql, "steps": 6_000, "eval_every": 500, "log_every": 500}
    return {"iql": curve(iql), "sac": curve(train("sac", root / f"online-{seed}", **data | online))}


def course():
    """A winding maze from one end to the other, which pays only on arrival."""
    rows = ["11111", "1r001", "11101", "10001", "10111", "100g1", "11111"]
    walls = [[cell if cell in "rg" else int(cell) for cell in row] for row in rows]
    env = gymnasium.make(MAZE, maze_map=walls, continuing_task=False, max_episode_steps=400)
    return gymnasium.wrappers.FlattenObservation(env)


def demonstrate(folder, seed, episodes=20):
    """Record a noisy controller that steers from corner to corner."""
    env, generator = tdrl.make_env(COURSE, seed), torch.Generator().manual_seed(seed)

    def steer(step: TensorDict):
        _, goal, place, speed = step["observation"].split(2)
        x, y = place.tolist()
        if y > 0.3:
            target = torch.tensor([1.0, 0.0 if x > 0.7 else 2.0])
        else:
            target = goal if y < -1.7 else torch.tensor([-1.0, -2.0 if x < -0.7 else 0.0])
        push = 5 * (target - place) - 1.5 * speed
        return step.set("action", (push + 0.3 * torch.randn(2, generator=generator)).clamp(-1, 1))

    with tdrl.EpisodicBuffer(folder, 30_000, env=COURSE, drop=["is_init"]) as buffer:
        for _ in range(episodes):
            buffer.add_episode(env.rollout(400, steer))
        assert buffer.episodes().returns.min() == 1


def demonstrations(root, seed):
    if not (data := root / f"demonstrations-{seed}").exists():
        demonstrate(data, seed)
    settings = {"env": COURSE, "steps": 12_000, "eval_episodes": 0, "seed": seed}
    runs = {
        "with": train("sac", root / f"with-{seed}", buffer=data, buffer_share=0.5, **settings),
        "without": train("sac", root / f"without-{seed}", **settings),
    }
    return {name: success(run, course(), 20) for name, run in runs.items()}


def bits(root, seed):
    settings = {"env": "tests.goal_envs:BitFlip", "steps": 40_000, "eval_episodes": 0, "seed": seed}
    settings |= {"her": True, "n_step": 1, "discount": 0.9}
    return success(train("dqn", root / f"bits-{seed}", **settings), BitFlip())


def maze(root, seed):
    settings = {"env": MAZE, "her": True, "steps": 12_000, "eval_episodes": 0, "seed": seed}
    return success(train("sac", root / f"maze-{seed}", **settings), gymnasium.make(MAZE))


def fetch(root, seed):
    settings = {"env": FETCH, "her": True, "steps": 20_000, "eval_episodes": 100, "seed": seed}
    return tdrl.Result(train("sac", root / f"fetch-{seed}", **settings)).last("eval/success")


def main():
    cases = {case.__name__: case for case in (mass, offline, demonstrations, bits, maze, fetch)}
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
