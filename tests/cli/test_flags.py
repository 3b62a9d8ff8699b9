"""Flags as people type them. Nothing that is typed is dropped without a word."""

import logging
import math
import shlex
import shutil
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal

import pytest

from tdrl import TdrlError
from tdrl.algorithms import ALGORITHMS, SACLagConfig
from tdrl.cli import main
from tdrl.cli.help import help_text
from tdrl.cli.settings import make_config, read_settings
from tests.helpers import ROOT, python


def read(text, kind=SACLagConfig):
    return read_settings(kind, shlex.split(text))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("--steps=150k --max_episode-steps 1_000", {"steps": 150_000, "max_episode_steps": 1000}),
        ("--hidden=8 16 --start_seed 3", {"hidden": (8, 16), "seed": 3}),
        ("--target-entropy -1e-3", {"target_entropy": -0.001}),
        ("--cost-limit -1k -inf", {"cost_limit": (-1000, -math.inf)}),
        ("--run-dir -x --experiment=--a_b=c", {"run_dir": "-x", "experiment": "--a_b=c"}),
        ("--experiment '' --run-dir 'a b'", {"experiment": "", "run_dir": "a b"}),
        (
            "--no_video --pixels --normalize off",
            {"video": False, "pixels": True, "normalize": False},
        ),
        ("--video=false --capacity None", {"video": False, "capacity": None}),
        ("--preset Paper --logger", {"preset": "paper", "logger": ()}),
        ("--env a --lr 1 --env b c", {"env": ("a", "b", "c"), "lr": 1}),
        ("--logger wandb --loggers TensorBoard", {"logger": ("wandb", "tensorboard")}),
        (
            "--env-kwargs a=1 --env_kwargs b=x '{\"c\": 2}'",
            {"env_kwargs": {"a": 1, "b": "x", "c": 2}},
        ),
        ("--steps 1k --steps 1000", {"steps": 1000}),
    ],
)
def test_spellings(text, meant, caplog):
    assert read(text) == meant and not caplog.text


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("--lr 1 --lr 2", {"lr": 2}),
        ("--seed 1 --start-seed 2", {"seed": 2}),
        ("--video --no-video", {"video": False}),
        ("--hidden 8 --hidden 16 16", {"hidden": (16, 16)}),
        ("--env-kwargs a=1 --env-kwargs a=2", {"env_kwargs": {"a": 2}}),
        (
            "--broker a --broker amqp://me:secret@127.0.0.1",
            {"broker": "amqp://me:secret@127.0.0.1"},
        ),
    ],
)
def test_the_last_of_two_values_counts_and_that_is_told(text, meant, caplog):
    assert read(text) == meant and "more than once" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--ste 5", "Unknown flag --ste. Did you mean --steps"),
        ("--no-vido", "Did you mean --no-video"),
        ("--lr x --lr 1", "--lr takes a number"),
        ("--no-video yes", "takes one value"),
        ("--steps 1 -- --lr 2", "--steps takes one value"),
        ("-x", "'-x' belongs to no flag"),
        ("--config", "takes a file"),
    ],
)
def test_mistakes_take_one_line(text, message):
    with pytest.raises(TdrlError, match=message) as error:
        read(text)
    assert "\n" not in str(error.value)


def test_files_and_flags_are_joined(tmp_path):
    (tmp_path / "a.toml").write_text("lr = 1\nsteps = 1\n[env_kwargs]\na = 1\nb = 1")
    (tmp_path / "b.yaml").write_text("steps: 2")
    given = read(f"--config {tmp_path}/a.toml --env-kwargs b=2 --config {tmp_path}/b.yaml")
    assert given == {"lr": 1, "steps": 2, "env_kwargs": {"a": 1, "b": 2}}
    (tmp_path / "c.yaml").write_text("seed: 1\nstart_seed: 2")
    with pytest.raises(TdrlError, match="seed is set twice"):
        read(f"--config {tmp_path}/c.yaml")


class Colour(Enum):
    RED, BLUE = 1, 2


@dataclass
class Own:
    """Settings that are 100% a user's."""

    data: Path
    """Where 50% of it lies."""
    colour: Colour = Colour.RED
    bits: Literal[8, 16] = 8
    norm: Literal["L1", "L2"] = "L1"
    scale: int | float | Literal["auto"] = "auto"
    pair: tuple[str, int] = ("a", 1)
    sizes: list[int] = field(default_factory=list)


def test_any_dataclass_gets_flags_and_help():
    given = read(
        "--data x --colour blue --bits 16 --norm l2 --scale .5 --pair b 2k --sizes 1 2", Own
    )
    assert make_config(Own, given, {}) == Own(
        Path("x"), Colour.BLUE, 16, "L2", 0.5, ("b", 2000), [1, 2]
    )
    with pytest.raises(TdrlError, match="--data has no default"):
        make_config(Own, {}, {})
    text = " ".join(help_text(Own, "own.py", {}).split())
    assert "100% a user's" in text and "--data PATH Where 50% of it lies." in text
    assert "--colour RED|BLUE (default: RED)" in text


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_help_explains_every_flag(algorithm, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit) as stop:
        main(["train", algorithm, "--steps", "many", "--preset", "paper", "-h"])
    entries = capsys.readouterr().out.split("\n  --")[1:]
    assert stop.value.code == 0 and len(entries) > 40
    assert [
        entry for entry in entries if "." not in entry.replace("...", "").split("(default")[0]
    ] == []
    assert any(entry.startswith("preset") and "(default: paper)" in entry for entry in entries)


def test_the_list_of_commands_imports_no_torch():
    code = "import sys, tdrl.cli; tdrl.cli.main(['--help']); assert 'torch' not in sys.modules"
    assert "train ALGO" in python("-c", code)[0]


def test_the_other_commands_keep_all_that_is_typed(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests" / "stored" / "v1" / "trained" / "sac", "run")
    for folder in "abc":
        Path(folder).mkdir()
        Path(folder, "scores.csv").write_text(f"env,from {folder}\nPendulum-v1,1")
    tables = [word for folder in "abc" for word in ("--table", f"{folder}/scores.csv")]
    for out in ("report.html", "page.md"):
        main(["report", "run", *tables, "-o", "lost.html", "-o", out])
        assert all(f"from {folder}" in Path(out).read_text() for folder in "abc")
    assert "-o is given more than once" in caplog.text
    main(["report", "run", "--beside", "a/scores.csv", "--beside", "b/scores.csv", "-o", "two.md"])
    assert all(f"from {folder}" in Path("two.md").read_text() for folder in "ab")

    seen = {}
    monkeypatch.setattr(
        "tdrl.collectors.work", lambda *_, env_kwargs, **__: seen.update(env_kwargs)
    )
    monkeypatch.setattr("tdrl.cli.worker.log", logging.getLogger("unused"))
    main(["worker", "--broker", "unused", "--env-kwargs", "a=1", "--env_kwargs", "b=2"])
    assert seen == {"a": 1, "b": 2}
    with pytest.raises(SystemExit):
        main(["check", "Pendulum-v1", "--env-kwargs", "gravty=1", "--env-kwargs", "g=2"])
    assert "gravty" in capsys.readouterr().err
