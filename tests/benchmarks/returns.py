"""The runs behind the scores of docs/performance.md.

    uv run --group bench python -m tests.benchmarks.returns [PATTERN ...] [--jobs 2] [--list]

A PATTERN selects runs by their names, as in 'fast/*_11' or 'baselines/*'; the default is all.
Each finished run joins the summary of its set in docs/data/returns, and is not made again. An
interrupted one resumes, so the same command can be given on any number of days.
"""

import argparse
import csv
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import tdrl
from tdrl.algorithms.ddpg import DISTRIBUTED
from tdrl.results import Result
from tdrl.results.summaries import read_runs, write_summary
from tests.benchmarks.suite import TASKS

DATA = Path(__file__).parents[2] / "docs" / "data" / "returns"
FIRST_SEED, SAC_SEED = 11, 41  # SAC was tuned on 0, 1, 11, 21 to 23 and from 100 on
SHARED = (
    *("walker-walk", "hopper-stand", "pendulum-swingup", "finger-turn_hard", "finger-spin"),
    *("cheetah-run", "finger-turn_easy", "acrobot-swingup", "hopper-hop", "walker-run"),
    *("reacher-hard", "cartpole-swingup", "reacher-easy", "walker-stand", "cartpole-balance"),
)
OTHERS = (
    *("ball_in_cup-catch", "fish-upright", "fish-swim", "point_mass-easy", "swimmer-swimmer6"),
    *("swimmer-swimmer15", "humanoid-stand", "humanoid-walk", "humanoid-run"),
)
SPARSE = ("cartpole-balance_sparse", "ball_in_cup-catch")
VARIED = (
    *("cartpole-swingup", "cheetah-run", "finger-spin"),
    *("reacher-hard", "walker-walk", "hopper-stand"),
)
FAMILY_TASKS = ("finger-spin", "pendulum-swingup", "walker-walk", "Hopper-v5")
MUJOCO = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Ant-v5", "Humanoid-v5")
CLASSIC = ("Pendulum-v1", "MountainCarContinuous-v0")
SAFETY = {"PointGoal1": 1_000_000, "PointCircle1": 300_000, "CarGoal1": 500_000}


@dataclass(frozen=True)
class Case:
    """One run. Its name is that of its set, a slash, and its own."""

    name: str
    algorithm: str
    settings: dict

    def summary(self, data):
        return data / f"{self.name.partition('/')[0]}.jsonl"


def grid(prefix, algorithm, envs, seeds=1, first=FIRST_SEED, **settings):
    return [
        Case(f"{prefix}{env}_{seed}", algorithm, {"env": env, "seed": seed, **settings})
        for seed in range(first, first + seeds)
        for env in envs
    ]


def meta_world_cases(prefix, **settings):
    settings |= {"eval_episodes": 20}
    return [
        Case(f"{prefix}{task.name}_{seed}", "sac", task.settings | settings | {"seed": seed})
        for seed in range(SAC_SEED, SAC_SEED + 3)
        for task in TASKS
        if task.family == "Meta-World"
    ]


def discrete_cases():
    """DQN was tuned on seeds from 100 on."""
    cases = grid("discrete/dqn_", "dqn", ["MountainCar-v0"], 3, 0, steps=120_000)
    cases += grid("discrete/dqn_", "dqn", ["LunarLander-v3", "CartPole-v1", "Acrobot-v1"], 3, 0)
    door = {"env": "minigrid:MiniGrid-DoorKey-5x5-v0", "steps": 100_000}
    cases += [Case(f"discrete/ppo_DoorKey_{n}", "ppo", door | {"seed": n}) for n in range(3)]
    long = {"env": "minatar.gym:BaseEnv", "steps": 1_000_000, "seed": 0, "eval_episodes": 50}
    return cases + [
        Case(f"minatar/dqn_{game}_0", "dqn", long | {"env_kwargs": {"game": game}})
        for game in ("breakout", "space_invaders")
    ]


def all_cases():
    """In the order of what they tell for their time."""
    cases = grid("fast/", "sac", SHARED, 3, SAC_SEED)
    cases += meta_world_cases("meta-world/")
    cases += grid("gymnasium/", "sac", [*MUJOCO, "BipedalWalker-v3"], 3, SAC_SEED)
    cases += grid("gymnasium/", "sac", ["Swimmer-v5"], 3, SAC_SEED, steps=60_000)
    cases += grid("gymnasium/", "sac", CLASSIC, 3, SAC_SEED, steps=30_000)
    lander = {"env_kwargs": {"continuous": True}}
    cases += grid("gymnasium/", "sac", ["LunarLander-v3"], 3, SAC_SEED, **lander)
    cases += discrete_cases()
    for task, steps in SAFETY.items():
        env, options = [f"Safety{task}-v0"], {"first": 1, "eval_episodes": 50}
        cases += grid("safety/sac-lag_", "sac-lag", env, 3, steps=steps, **options)
        for algorithm in ("ppo-lag", "trpo-lag"):
            cases += grid(f"safety/{algorithm}_", algorithm, env, steps=1_000_000, **options)
    cases += grid("others/", "sac", OTHERS + SPARSE[:1], 3, SAC_SEED)
    cases += grid("efficient/", "sac", SHARED, 3, SAC_SEED, preset="efficient")
    cases += meta_world_cases("efficient-meta-world/", preset="efficient")
    cases += grid("efficient-gymnasium/", "sac", MUJOCO, 3, SAC_SEED, preset="efficient")
    kept = ("quadruped-walk", "quadruped-run", "cartpole-swingup_sparse", *SPARSE)
    cases += grid("efficient-others/", "sac", kept, 3, SAC_SEED, preset="efficient")
    humanoid = {"steps": 1_000_000, "preset": "efficient"}
    cases += grid("efficient-others/", "sac", ["humanoid-walk"], 2, SAC_SEED, **humanoid)
    for algorithm, steps in {"td3": 50_000, "tqc": 50_000, "d4pg": 50_000, "redq": 20_000}.items():
        cases += grid(f"family/{algorithm}_", algorithm, FAMILY_TASKS, steps=steps)
    for precision in ("bfloat16", "float32"):
        tasks = (*VARIED, "pendulum-swingup", "finger-turn_hard")
        cases += grid(f"precision/{precision}_", "sac", tasks, 3, 31, precision=precision)
    cases += grid("long/", "sac", SHARED, steps=500_000, preset="efficient")
    rest = [env for env in SHARED + OTHERS if env not in VARIED]
    for prefix, envs in (("baselines", VARIED), ("more-baselines", rest)):
        cases += grid(f"{prefix}/ddpg_", "ddpg", envs, steps=1_000_000)
        cases += grid(f"{prefix}/tqc_", "tqc", envs, steps=1_000_000)
        cases += grid(f"{prefix}/d3pg_", "ddpg", envs, name="d3pg", **DISTRIBUTED)
        cases += grid(f"{prefix}/d4pg_", "d4pg", envs, **DISTRIBUTED)
    return cases


def summarized(summary):
    return read_runs([summary]) if summary.exists() else []


def missing(cases, data):
    summaries = {case.summary(data) for case in cases}
    done = {f"{path.stem}/{run.name}" for path in summaries for run in summarized(path)}
    return [case for case in cases if case.name not in done]


def run(case, root, callbacks=()):
    """Train or resume. Returns the CPU seconds, unless a part of them was spent earlier."""
    folder, started = root / case.name, time.process_time()
    if (folder / "config.json").exists():
        tdrl.train(case.algorithm, resume=folder, callbacks=callbacks)
        return None
    settings = {"eval_every": 0, "video": False, "run_dir": folder} | case.settings
    tdrl.train(case.algorithm, callbacks=callbacks, **settings)
    return time.process_time() - started


def finished(cases, root, jobs):
    """Yield each case with its future, as it ends."""
    waiting, running = list(cases), {}
    with ProcessPoolExecutor(jobs) as pool:
        while waiting or running:
            # A pool would start what it has queued even after Ctrl-C, so it gets no more than fits.
            while waiting and len(running) < jobs:
                case = waiting.pop(0)
                running[pool.submit(run, case, root)] = case
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future


def record(case, root, data, seconds):
    data.mkdir(parents=True, exist_ok=True)
    write_summary([*summarized(case.summary(data)), Result(root / case.name)], case.summary(data))
    if seconds is not None:
        with (data / "cpu_seconds.csv").open("a", newline="") as file:
            header = [] if file.tell() else [("Run", "CPU seconds")]
            csv.writer(file, lineterminator="\n").writerows([*header, (case.name, round(seconds))])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--root", type=Path, default=Path("runs/returns"))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--list", action="store_true", help="only name the runs that are missing")
    options = parser.parse_args()
    chosen = [c for c in all_cases() if any(fnmatch(c.name, p) for p in options.patterns)]
    if not chosen:
        parser.error("No run has such a name. Try --list.")
    cases, failed = missing(chosen, options.data), []
    print(*(case.name for case in cases), f"{len(cases)} of {len(chosen)} are missing.", sep="\n")
    if options.list:
        return
    for case, future in finished(cases, options.root, options.jobs):
        if error := future.exception():
            failed.append(f"{case.name}: {error}")
        else:
            record(case, options.root, options.data, future.result())
    if failed:
        raise SystemExit("\n".join(["These runs failed:", *failed]))


if __name__ == "__main__":
    main()
