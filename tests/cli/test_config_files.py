"""Config files as people type them."""

import json
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdrl import TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.cli.config_files import read_config_file
from tdrl.cli.settings import make_config, read_settings
from tdrl.cli.values import read_value
from tdrl.envs.building.registry import canonical_name
from tests.helpers import differences, small_run

FILES = {
    "a.toml": 'env = "pendulum_v1"\nsteps = 1e6\nlr = 3e-4 # ok\nCapacity = 100k\nwarmup = 1_000\n'
    'hidden = [64, 64]\nvideo = false\nlogger = "wandb"\n[env-kwargs]\ng = 9.8\n',
    "b.YML": "env: PENDULUM-V1\nsteps: 1_000_000\nlr: 3e-4\ncapacity: 100K\nwarmup: 01000\n"
    "hidden:\n  - 64\n  - 64\nvideo: no\nlogger: [WandB]\nenv_kwargs: {g: 9.8}\nthreads:\n",
    "c.json": '{\n\t"env": "Pendulum-v1", "steps": 1e6, "lr": "0.0003", "capacity": 100k,\n'
    '\t"warmup": 1_000, "hidden": "64, 64", "video": false, "logger": ["wandb"],\n'
    '\t"env_kwargs": {"g": 9.8}, "threads": null,\n}',
}
MEANT = {"steps": 10**6, "lr": 3e-4, "capacity": 10**5, "warmup": 1000, "hidden": (64, 64)}
MEANT |= {"env": "Pendulum-v1", "video": False, "logger": ("wandb",), "env_kwargs": {"g": 9.8}}


def config_from(path, *flags):
    given = read_settings(SACConfig, ["--config", str(path), *flags])
    return make_config(SACConfig, given | {"env": given.get("env", [None])[0]}, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_spelling_reads_the_same(name, encoding, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    config = config_from(tmp_path / name)
    assert replace(config, env=canonical_name(config.env)) == SACConfig(**MEANT)
    assert config_from(tmp_path / name, "--lr", "0.5").lr == 0.5


@given(st.integers(0, 10**12), st.sampled_from(["{}", "{:_}", "{}.0", " {} "]))
def test_counts(number, form):
    assert read_value("n", int, form.format(number)) == number
    assert (
        read_value("n", int, f"{number}k") == read_value("n", float, f"{number}e3") == 1000 * number
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "batchsize = 3", "unknown key, 'batchsize'. Did you mean batch_size"),
        ("a.toml", "discount = 1.5", "at least 0 and at most 1"),
        ("a.toml", "steps = 1.5", "steps takes a whole number"),
        ("a.toml", "steps = true", "steps takes a whole number"),
        ("a.toml", "steps = = 1", "line 1"),
        ("a.toml", 'algorithm = "ppo"', "is for ppo"),
        ("a.toml", "x = " + "[" * 9000, "16 levels"),
        ("a.toml", "a" + ".a" * 20 + " = 1", "16 levels"),
        ("a.json", "[" * 9000, "16 levels"),
        ("a.json", "[1]", "names and their values"),
        ("a.yaml", "lr: 0,001", "lr takes a number"),
        ("a.yaml", "lr: 1\nLR: 2", "lr is set twice"),
        ("a.yaml", "a: &a [1]\nb: [*a, *a]", "line 2 has an alias"),
        ("a.yaml", "#" * 70_000, "65,536 bytes"),
        ("a.toml", "", "names and their values"),
        ("a.ini", "", "must end in"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(TdrlError, match=message):
        config_from(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "a" + ".a" * 20_000 + " = 1"),
        ("a.toml", "[a" + ' . "#"' * 9_000 + "]"),
        ("a.toml", "x = {s = '\"', a" + ".''" * 15_000 + " = 1}"),
        ("a.toml", 's = """\\"""#"""\n[[a' + ".a" * 20_000 + "]]"),
        ("a.yaml", "- " * 20_000),
        ("a.yaml", "{a: " * 10_000),
        ("a.yaml", "a: {b: " + "a." * 20_000 + "a, c: [" * 20),
        ("a.json", '{"a": ' * 9_000),
    ],
    ids=lambda value: value[:12],
)
def test_deep_nesting_is_refused_in_little_memory(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(TdrlError, match="16 levels"):
            read_config_file(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_dots_in_text_and_numbers_are_not_keys(tmp_path):
    dots = "a." * 40
    text = f'# {dots}\na = \'{dots}\'\nb = """\n{dots}"""\nc.d = {[0.5] * 40}'
    (tmp_path / "a.toml").write_text(text)
    assert read_config_file(tmp_path / "a.toml") == {"a": dots, "b": dots, "c": {"d": [0.5] * 40}}


def test_a_runs_own_config_repeats_it(tmp_path):
    first = small_run(
        "td3",
        tmp_path / "a 😀",
        env="Pendulum-v1",
        steps=60,
        warmup=40,
        learner="eager",
        experiment="😀",
    )
    main(["train", "--config", str(first / "config.json"), "--run-dir", str(tmp_path / "b")])
    assert differences(first, tmp_path / "b") == []
    assert json.loads((tmp_path / "b" / "config.json").read_text())["experiment"] == "😀"
