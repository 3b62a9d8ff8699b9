"""Evaluating, comparing and exporting runs."""

import json
import sys
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from tdrl import Result, load_policy, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.cli import main
from tdrl.config import stored
from tdrl.config.origin import Origin
from tdrl.config.resolving import Settings
from tdrl.config.rules import Task
from tdrl.envs.building.factory import make_simulator
from tdrl.results.curves import band
from tdrl.results.experiments import experiments
from tdrl.results.exporting import PurePolicy, export_policy
from tdrl.results.runs import find_runs
from tdrl.results.statistics import interquartile_mean, mean_with_interval
from tests import toys
from tests.helpers import fingerprint, python, small_run
from tests.own_envs import Guess, Team


def test_statistics_by_hand():
    assert mean_with_interval([1, 2, 3]) == pytest.approx(
        (2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4
    )
    assert interquartile_mean([[0, 1, 2, 3], [4, 5, 6, 1000]]).value == 3.5
    # Redrawing within each task cannot change these scores; redrawing from the pool would.
    assert interquartile_mean([[0] * 4, [10] * 4]) == (5, 5, 5)
    assert interquartile_mean([[0, 1]]) == (0.5, 0, 1) and str(interquartile_mean([[7]])) == "7"


def fake_run(folder, returns, steps=300, **settings):
    folder.mkdir(parents=True)
    config = ALGORITHMS["sac"](**{"env": "walker-walk", "steps": steps, **settings})
    usual = Settings(config, Task())
    config = replace(config, **{name: usual.without_rules(name) for name in usual})
    stored.write(config, Origin(), folder, has_masks=False, own={"objects": [], "imports": []})
    rows = [{"step": 100 * n, "time": 60 * n, "eval/return": r} for n, r in enumerate(returns, 1)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + '{"ste')


def test_seeds_are_pooled_and_other_settings_are_not(tmp_path, caplog):
    fake_run(tmp_path / "group" / "a", [0, 10, 20], seed=0)
    fake_run(tmp_path / "group" / "b", [2, 30, 40], seed=1, log_every=5)
    fake_run(tmp_path / "early", [999], seed=2)
    fake_run(tmp_path / "other", [1, 1, 1], lr=0.5)
    first, second = experiments(find_runs([tmp_path, tmp_path / "other"]))
    assert (first.label, second.label) == (
        "sac lr=0.001",
        "sac lr=0.5",
    ) and "unfinished" in caplog.text
    places, values, _ = band(first, "return", "minutes")
    assert places.tolist() == [1, 2, 3] and values.mean(0).tolist() == [1, 20, 30]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    runs = tmp_path / "runs"
    for env, base in (("walker-walk", 900), ("cheetah-run", 100)):
        for seed in range(2):
            fake_run(runs / f"{env}{seed}", [0, 0, base + 10 * seed], env=env, seed=seed)
    fake_run(runs / "<b>x<" / "b>|y", [5], lr=0.5, env_kwargs={"a": "<i>$^$"})
    (runs / "walker-walk0" / "videos").mkdir()
    (runs / "walker-walk0" / "videos" / "final.mp4").write_bytes(b"film")
    main(["report", str(runs), "-o", str(tmp_path / "out" / "r.html")])
    page, table = (
        Page((tmp_path / "out" / "r.html").read_text()),
        (tmp_path / "out" / "r.md").read_text(),
    )
    assert "<b>x</b>|y" in "\n".join(page.texts) and not {"b", "i", "script"} & page.tags
    assert {source[:10] for source in page.sources if source[0] != "#"} == {
        "data:image",
        "data:video",
    }
    assert (
        r"\<b\>x\</b\>\|y" in table
        and "| 905 (900 to 910) |" in table
        and "| lr | 0.001 |" in table
    )
    assert "| 2 | 505 (500 to 510) |" in table
    main(["plot", str(runs), "--x", "minutes", "-o", str(tmp_path / "c.svg")])
    assert "minutes" in (tmp_path / "c.svg").read_text()


def test_a_page_is_filled_from_a_summary_beside_reference_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for env, seed, score in (
        ("walker-walk", 1, 900),
        ("walker-walk", 0, 700),
        ("hopper-hop", 0, 9),
    ):
        fake_run(tmp_path / "runs" / f"{env}{seed}", [0, 0, score], env=env, seed=seed)
    main(["report", "runs", "-o", "all.jsonl"])
    assert str(tmp_path) not in (tmp_path / "all.jsonl").read_text()
    theirs = "\ufeffENV;Groups;<A>;B\r\nWalker-Walk;easy|all;1e3;5\r\n\r\nhopper-hop;hard|all;2\r\n"
    (tmp_path / "theirs.csv").write_text(theirs)
    (tmp_path / "raw_speed.csv").write_text('What,Ratio\n"a, b",2\n')
    (page := tmp_path / "page.md").write_text("Before\n")
    command = ["report", "all.jsonl", "--beside", "theirs.csv", "--table", "raw_speed.csv"]
    with pytest.raises(SystemExit):
        main([*command, "-o", "page.md"])
    assert page.read_text() == "Before\n"
    page.write_text("Before\n<!-- made by tdrl report -->old<!-- end of tdrl report -->\nAfter")
    main([*command, "-o", "page.md"])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After") and "old" not in "".join(lines)
    assert {"## Raw speed", "| a, b | 2 |", r"| Group | Envs | sac | \<A\> | B |"} < set(lines)
    assert {"| all | 2 | 404 | 501 |  |", "| Walker-Walk | 800 | 1,000 | 5 | 700; 900 |"} < set(
        lines
    )
    main(["plot", "all.jsonl"])
    assert (tmp_path / "curves.png").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "task,A\nx,1", "column named env"),
        ("a.csv", "env,A\nx,high", "A on x is 'high'"),
        ("a.csv", "env,A\nx,1\nX,2", "lists X twice"),
        ("a.csv", "env,A\nx,1,000", "more cells"),
        ("a.jsonl", '{"step": 1}', "not a tdrl summary"),
        ("a.jsonl", '{"format": "tdrl summary", "version": 3}', "Upgrade"),
        ("a.jsonl", '{"format": "tdrl summary", "version": 1}\n[]', "damaged"),
    ],
)
def test_unfit_summaries_and_references(name, content, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fake_run(tmp_path / "run", [1, 2, 3])
    (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit) as stop:
        main(["report", "run", *(["--beside"] if name == "a.csv" else []), name])
    assert message in str(stop.value) + capsys.readouterr().err


def test_eval_reports_raw_returns_and_changes_nothing(tmp_path, capsys):
    run_dir = small_run("td3", tmp_path / "run", env="tests.toys:LateCost", steps=20)
    before = fingerprint(tmp_path)
    main(["eval", str(run_dir), "--best", "--episodes", "3"])
    out = capsys.readouterr().out
    assert (
        "return    15 (15 to 15)" in out
        and "cost      1 (1 to 1)" in out
        and fingerprint(tmp_path) == before
    )
    assert Result(run_dir).eval_return == 15


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval nowhere", "no run at nowhere"),
        ("plot empty", "holds none"),
        ("plot new", "nothing to plot"),
        ("eval new", "no policy"),
        ("report new -o r.txt", "must end in .html"),
        ("export empty", "is not a run"),
        ("export new --format torch -o p.onnx", "must end in .pt2"),
        ("train sac --logger tensorboard", "pip install tensorboard"),
    ],
)
def test_mistakes(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    fake_run(tmp_path / "new", [])
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


EXPORTS = {
    "box": ("sac", toys.Reach, {}),
    "history": ("sac", toys.Reach, {"history": 3}),
    "choice": ("dqn", "Blackjack-v1", {"smoothness": 1.0}),
    "parts": (
        "ppo",
        partial(Guess, "nested", "multi-discrete"),
        {"recurrent": "lstm", "history": 2},
    ),
    "images": ("sac", partial(Guess, "both"), {"recurrent": "gru", "frame_stack": 2}),
    "agents": ("ppo", Team, {"share_parameters": False, "history": 2}),
}
UNDER_ONNXRUNTIME = """
import pathlib, sys, numpy as np, onnxruntime
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
    session, data = onnxruntime.InferenceSession(path), np.load(path.with_suffix(".npz"))
    inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
    for size in (1, 3):
        kinds = {"float": np.float32, "double": float, "uint8": np.uint8, "int64": int}
        own = [i for i in inputs if i.name not in data]
        carried = {i.name: np.ones([size, *i.shape[1:]], kinds[i.type[7:-1]]) for i in own}
        for t, expected in enumerate(data["action"][:, :size]):
            given = {i.name: data[i.name][t, :size] for i in inputs if i.name in data}
            action, *after = session.run(None, given | carried)
            carried = {name.removeprefix("next_"): value for name, value in zip(outputs[1:], after)}
            assert action.dtype == expected.dtype and action.shape == expected.shape, path
            assert abs(action - expected).max() <= 1e-5, path
    print(path.stem)
assert not {"torch", "tdrl"} & sys.modules.keys()
"""


def recorded(policy, source, names):
    """Six steps of three envs, across the end of an episode, by `policy.act`."""
    columns = {name: [] for name in (*names, "is_init", "action")}
    for seed in range(3):
        simulator, start = make_simulator(source, seed), True
        for _ in range(6):
            if start:
                policy.reset()
                raw = simulator.reset(seed)
            action = policy.act(raw)
            for name, feature in zip(names, policy.spaces.features, strict=True):
                value = raw
                for key in feature.path:
                    value = value[key]
                dtype = (
                    np.uint8 if feature.image else np.int64 if feature.categories else np.float32
                )
                columns[name].append(np.array(value, dtype))
            columns["is_init"].append(start)
            columns["action"].append(list(action.values()) if policy.spaces.agents else action)
            raw, _, *flags = simulator.step(action)
            start = any(flags)
    return {
        n: np.array(v).reshape(3, 6, *np.shape(v)[1:]).swapaxes(0, 1) for n, v in columns.items()
    }


@pytest.mark.slow
def test_exports_match_the_policy(tmp_path):
    for name, (algorithm, source, settings) in EXPORTS.items():
        stacks = {key: settings.get(key, 1) for key in ("frame_stack", "history")}
        env = make_env(source, last_action="smoothness" in settings, **stacks)
        config = ALGORITHMS[algorithm](hidden=(8,), memory_size=4, **settings).resolved(env.spaces)
        trained = config.build(env.spaces).explorer.policy
        trained.observe(env.rollout(20, break_when_any_done=False))
        for parameter in trained.module.actor.parameters():
            parameter.data.normal_(std=0.3)
        trained.save(tmp_path / name)
        policy = load_policy(tmp_path / name)
        inputs = export_policy(policy, tmp_path / f"{name}.onnx")["inputs"]
        pure = PurePolicy(policy)
        carried = {key: pure.examples[key] for key in pure.carried}
        data = recorded(policy, source, [key for key in inputs if key not in (*carried, "is_init")])
        np.savez(tmp_path / name, **data)

        export_policy(policy, tmp_path / f"{name}.pt2")
        carried = {key: x.new_ones(3, *x.shape[1:]) for key, x in carried.items()}
        given = [torch.tensor(data[key][0]) if key in data else carried[key] for key in inputs]
        found = torch.export.load(tmp_path / f"{name}.pt2").module()(*given)
        np.testing.assert_allclose(found[0] if carried else found, data["action"][0], atol=1e-5)
    assert python("-c", UNDER_ONNXRUNTIME, tmp_path, cwd=tmp_path)[0].split() == sorted(EXPORTS)
