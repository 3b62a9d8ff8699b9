"""The smallest runs that a group can have."""

import json
from pathlib import Path

import pytest

from tdrl.cli import main
from tests.helpers import small_flags

TINY = {
    **{"env": "tests.toys:Reach", "steps": 40, "warmup": 30, "num_envs": 1, "batch_size": 4},
    **{"hidden": (4,), "learner": "eager", "video": False, "eval_episodes": 1, "capacity": 200},
}
FLAGS = small_flags(**TINY)


def without(*names):
    return {name: value for name, value in TINY.items() if name not in names}


def stored(folder="group"):
    return json.loads(Path(folder, "group.json").read_text())


def refusal(capsys, *words):
    with pytest.raises(SystemExit):
        main(list(words))
    return capsys.readouterr().err
