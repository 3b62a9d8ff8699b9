"""Search around SAC's preset for settings that suit the whole tuning split of the suite.

    uv run --group bench --extra envpool python -m tests.benchmarks.search run [COUNT]
    uv run python -m tests.benchmarks.search effects

Every run is short, and draws each of its settings at random. So each run tells of all settings at
once, which a search that compares whole settings could not afford: one run's score has a deviation
of about 0.2. Runs are appended to docs/data/search.csv, and `effects` fits each choice's gain over
the first of its setting, with a standard error.
"""

import argparse
import contextlib
import csv
import io
import random
import tempfile
import time
from pathlib import Path

import numpy as np

import tdrl
from tests.benchmarks.suite import TASKS

RUNS = Path(__file__).parents[2] / "docs" / "data" / "search.csv"
FRAMES, FIRST_SEED = 50_000, 1000
TUNED = {task.name: task for task in TASKS if task.tuned}
CHOICES = {  # None is what the preset's rules give
    "self_prediction": (None, 0, 400),
    "dynamics_weight": (0, 10),
    "combine": ("min", "mean"),
    "n_step": (None, 1, 3),
    "novelty_bonus": (0.2, 0),
    "correlated_noise": (True, False),
    "recency": (1, 0),
    "lr": (None, 5e-4),
    "polyak": (None, 0.005),
    "batch_size": (None, 256),
}


def run(number):
    """Make the search's run of this number, and return its row."""
    task, draw = list(TUNED.values())[number % len(TUNED)], random.Random(number)
    chosen = {name: draw.choice(choices) for name, choices in CHOICES.items()}
    settings = {name: value for name, value in chosen.items() if value is not None} | task.settings
    settings |= {"steps": FRAMES, "anneal_steps": FRAMES, "seed": FIRST_SEED + number}
    settings |= {"eval_every": 0, "checkpoint_every": 0, "video": False}
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        last = {}
        tdrl.train("sac", run_dir=folder, callbacks=[last.update], **settings)
    results = {"return": round(last["eval/return"], 1), "success": last.get("eval/success", "")}
    return {"task": task.name, **chosen, **results, "seconds": round(time.process_time() - started)}


def read():
    return list(csv.DictReader(RUNS.read_text().splitlines())) if RUNS.exists() else []


def effects(rows):
    """Return each choice's gain in score and its standard error, beside each task's own level."""
    levels = [(name, str(value)) for name, values in CHOICES.items() for value in values[1:]]
    columns = levels + [("task", name) for name in {row["task"] for row in rows}]
    design = np.float64([[row[name] == value for name, value in columns] for row in rows])
    scores = np.float64([TUNED[row["task"]].score(float(row["return"])) for row in rows])
    inverse = np.linalg.pinv(design.T @ design)
    gains = inverse @ design.T @ scores
    variance = np.square(scores - design @ gains).sum() / max(len(rows) - len(columns), 1)
    errors = np.sqrt(variance * inverse.diagonal())
    return {level: (gains[index], errors[index]) for index, level in enumerate(levels)}


def print_effects():
    rows = read()
    groups = {"all": rows}
    for row in rows:
        groups.setdefault(TUNED[row["task"]].family, []).append(row)
    fits = {f"{name} ({len(own)} runs)": effects(own) for name, own in groups.items()}
    print("| Choice |", " | ".join(fits), "|\n" + "|---" * (len(fits) + 1) + "|")
    for level in effects(rows):
        cells = ("{:+.3f} ± {:.3f}".format(*fit[level]) for fit in fits.values())
        print("|", " ".join(level), "|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("run", "effects"))
    parser.add_argument("count", type=int, nargs="?", default=len(TUNED))
    options = parser.parse_args()
    for _ in range(options.count if options.command == "run" else 0):
        row = run(len(read()))
        with RUNS.open("a", newline="") as file:
            header = [] if file.tell() else [row.keys()]
            csv.writer(file, lineterminator="\n").writerows([*header, row.values()])
    if read():
        print_effects()


if __name__ == "__main__":
    main()
