"""A run's files after a cut, its folder when the env moves, and other machines' devices."""

import math
import os
import types

import pytest
import torch

import tdrl
from tdrl.cli.config_files import read_config_file
from tdrl.cli.values import read_value
from tdrl.randomness import GlobalRandomState
from tests import toys
from tests.helpers import metrics, resume, small_run

SHORT = {"env": "tests.toys:Reach", "steps": 120, "warmup": 999, "log_every": 40}


def test_a_log_that_was_cut_in_mid_line_heals(tmp_path):
    log = small_run("sac", tmp_path, **SHORT) / "metrics.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole[:-20])
    assert [row["step"] for row in metrics(resume("sac", tmp_path, steps=160))] == [40, 80, 160]
    log.write_bytes(whole[:30] + whole)  # as a cut and a resume used to leave it
    assert [row["step"] for row in tdrl.Result(tmp_path).metrics] == [40, 80, 120]


class Wandering(toys.Reach):
    def __init__(self):
        os.chdir(os.environ["ELSEWHERE"])


def test_a_run_stays_where_it_was_asked_for_when_its_env_changes_folder(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("ELSEWHERE", str(elsewhere))
    monkeypatch.chdir(tmp_path)
    small_run("sac", "run", **SHORT | {"env": f"{__name__}:Wandering"})
    monkeypatch.chdir(tmp_path)
    resume("sac", "run", steps=160)
    assert len(tdrl.EpisodicBuffer.open(tmp_path / "run")) == 160 and not list(elsewhere.iterdir())


def test_yaml_words_have_their_meaning_and_thousands_are_not_two_numbers(tmp_path):
    (path := tmp_path / "a.yaml").write_text("env_kwargs: {windy: no, on: 'no', far: -.inf}")
    assert read_config_file(path) == {"env_kwargs": {"windy": False, "on": "no", "far": -math.inf}}
    assert read_value("limit", float, ".inf") == math.inf
    assert read_value("hidden", tuple[int, ...], "256,256") == (256, 256)
    for text in ("1,024", "1,500", "256, 10,000"):
        with pytest.raises(tdrl.TdrlError, match="without commas"):
            read_value("hidden", tuple[int, ...], text)


def test_the_generator_of_any_accelerator_is_saved_and_forked(monkeypatch):
    own = torch.Generator()
    mps = types.SimpleNamespace(
        is_available=lambda: True, get_rng_state=own.get_state, set_rng_state=own.set_state
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: mps)
    with GlobalRandomState().forked(0):
        inside = torch.rand(3, generator=own)
    assert torch.equal(torch.rand(3, generator=own), inside)


@pytest.mark.parametrize(("device", "message"), [("cuda:1", "one GPU"), ("cuda", "machine has 1")])
def test_ranks_that_would_share_a_gpu_are_refused(tmp_path, monkeypatch, device, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(tdrl.TdrlError, match=message):
        small_run("sac", tmp_path, **SHORT, device=device)


def test_a_missing_device_comes_with_torchs_reason(tmp_path):
    with pytest.raises(tdrl.TdrlError, match="Expected one of cpu"):
        small_run("sac", tmp_path, **SHORT, device="tpu")
