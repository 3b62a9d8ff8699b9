"""How well SAC's steps keep a clock while it learns, by a mock plant's own record.

    python -m tests.benchmarks.period  # five minutes at 10 ms

The run has default settings, but for five checkpoints and evaluations of two episodes. A step's
lateness is its time since the step before, less the period, across resets too. Only the wait for
the last evaluation, which follows the last update, is left out.

Beside the run, a process does nothing but keep the same clock. It shows how late the machine
itself wakes a thread, which a virtual one may do by many milliseconds.
"""

import argparse
import subprocess
import sys
import tempfile

import numpy as np

import tdrl
from tests import tank

LATE, SHARE_ON_TIME, EVALUATIONS, EPISODES = 0.002, 0.999, 5, 2


IDLE = """
import select, sys
from tdrl.envs import StepClock
from tdrl.system import real_time_priority
clock = StepClock(float(sys.argv[1]))
print(flush=True)
with real_time_priority():
    while not select.select([sys.stdin], [], [], 0)[0]:
        clock.wait()
print(f"{clock.late_steps} of {clock.steps:,} late, worst {1000 * clock.max_lateness:.2f} ms.")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of training steps")
    parser.add_argument("--period", type=float, default=0.01)
    parser.add_argument("--algorithm", default="sac")
    options = parser.parse_args()
    steps = round(options.seconds / options.period)
    length, every = min(200, steps // 50), steps // EVALUATIONS
    settings = {"eval_every": every, "checkpoint_every": every, "eval_episodes": EPISODES}
    if options.algorithm != "ppo" and steps < 20_000:
        settings["warmup"] = steps // 10
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    idle = subprocess.Popen([sys.executable, "-c", IDLE, str(options.period)], **pipes)
    idle.stdout.readline()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        result = tdrl.train(
            options.algorithm,
            env=tank.Tank,
            env_kwargs={"length": length},
            real=True,
            period=options.period,
            steps=steps,
            run_dir=folder,
            callbacks=[(rows := []).append],
            **settings,
        )
        assert result.finished
    played = tank.episodes()
    parts = played[:-EPISODES], played[-EPISODES:]
    late = np.concatenate([tank.lateness(sum(part, []), options.period) for part in parts])  # noqa: RUF017
    share, returns = np.mean(late < LATE), [r["eval/return"] for r in rows if "eval/return" in r]
    median, high, worst = 1000 * np.quantile(late, [0.5, SHARE_ON_TIME, 1])
    print(f"{len(late):,} steps, of which {share:.3%} were less than {1000 * LATE:g} ms late.")
    print(f"Lateness: median {median:.3f} ms, 99.9th percentile {high:.2f}, worst {worst:.2f}.")
    print("Evaluations:", *(f"{each:.1f}" for each in returns))
    print("The run's own count:", *(f"{k} {v:g}" for k, v in rows[-1].items() if "clock/" in k))
    print("An idle process:", idle.communicate()[0].strip())
    is_met = share >= SHARE_ON_TIME and late.max() <= options.period
    print("The target is met." if is_met else "The target is NOT met.")
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
