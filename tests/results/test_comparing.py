"""A report pools only runs that are known to be alike, and no score depends on other rows."""

import importlib
import json
import shutil
import sys
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch import nn

import tdrl
from tdrl import Result, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.observers.metrics import MAX_POINTS, MetricsLog, Outline, read_metrics
from tdrl.results import tables
from tdrl.results.curves import plot_experiments
from tdrl.results.experiments import experiments
from tdrl.results.references import read_scales
from tdrl.results.summaries import read_runs
from tests.helpers import SMALL
from tests.results.test_results import fake_run

BRIEF = SMALL | {"env": "Pendulum-v1", "steps": 20, "warmup": 20, "learner": "eager"}
BRIEF |= {"max_episode_steps": 5, "eval_episodes": 1}
GYM = ("Pendulum-v1", "Hopper-v5", "Ant-v5")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tdrl.observers.outputs.plot_curves", lambda *_: None)


def seeds(*paths):
    return [(each.label, len(each.scored)) for each in experiments(read_runs(paths or ["runs"]))]


def train(seed, kind="sac", **settings):
    return tdrl.train(kind, **BRIEF | settings, seed=seed, run_dir=f"runs/{seed}")


def edit(run, **entries):
    file = Path(run, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


class MyActor(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(3, width), nn.Linear(width, 2))


class Shrinker(tdrl.Observer):
    def __init__(self, factor):
        self.factor = factor

    def on_step(self, run):
        for parameter in run.policy.parameters():
            parameter.data *= self.factor


def notebook_class(size):
    @dataclass(frozen=True, kw_only=True)
    class Mine(SACConfig):
        def entropy_options(self):
            return super().entropy_options() | {"discount": 1 / size}

    Mine.__module__, Mine.__qualname__ = "notebook", "Mine"
    return Mine


OBJECTS = {
    "actor": lambda size: {"actor": MyActor(size)},
    "lambda": lambda size: {"env": lambda: gymnasium.make("Pendulum-v1", g=size)},
    "class": lambda size: {"kind": notebook_class(size)},
    "observer": lambda size: {"observers": [Shrinker(1 / size)]},
    "callback": lambda size: {"callbacks": [lambda row: row["step"] > 100 * size]},
}


@pytest.mark.parametrize("case", OBJECTS)
def test_runs_with_objects_are_pooled_only_by_name(case):
    for seed, size in enumerate((2, 20)):
        train(seed, **OBJECTS[case](size))
    (first, one), (second, other) = seeds()
    assert (one, other) == (1, 1) and first.endswith(" [0]") and second.endswith(" [1]")
    main(["report", "runs", "-o", "all.jsonl"])
    assert seeds("all.jsonl") == seeds("all.jsonl", "runs") == seeds()
    for seed in range(2):
        edit(f"runs/{seed}", name="mine")
    assert seeds() == [("mine", 2)]


def test_a_name_parts_runs_and_never_hides_a_setting(tmp_path):
    for seed, (name, lr) in enumerate([("a", 0.1), ("a", 0.1), ("a", 0.2), ("b", 0.1)]):
        fake_run(tmp_path / "runs" / str(seed), [1, 2, 3], seed=seed, name=name, lr=lr)
    assert seeds() == [("a lr=0.1", 2), ("a lr=0.2", 1), ("b", 1)]
    with pytest.raises(TdrlError, match="--name must be"):
        SACConfig(name=" ")


def test_resuming_remembers_an_observer_and_can_give_a_name():
    train(0, observers=[Shrinker(0.5)])
    train(1)
    tdrl.train("sac", resume="runs/0")
    assert seeds() == [("sac [0]", 1), ("sac", 1)]
    main(["train", "--resume", "runs/0", "--name", "shrunk"])
    assert seeds() == [("sac", 1), ("shrunk", 1)]


def test_runs_with_objects_are_alike_within_their_group(tmp_path):
    for seed, name in enumerate(["g/a", "g/b", "g/stray", "h/a"]):
        fake_run(tmp_path / "runs" / name, [1, 2, 3], seed=seed, env_kwargs={"f": print})
        Path("runs", name).with_name("group.json").write_text('{"runs": {"a": {}, "b": {}}}')
    main(["report", "runs", "-o", "all.jsonl"])
    assert seeds() == seeds("all.jsonl") == [("sac [g]", 2), ("sac [g/stray]", 1), ("sac [h]", 1)]


@pytest.mark.parametrize("env", ["swing:make", "Swing-v0"])
def test_an_edit_to_what_an_env_imports_parts_its_runs(env, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(
        gymnasium.registry,
        "Swing-v0",
        gymnasium.envs.registration.EnvSpec("Swing-v0", "swing:make"),
    )
    Path("swing.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv\nfrom planet import G\n"
        "def make(): return PendulumEnv(g=G)"
    )
    for seed, gravity in enumerate((2, 2, 20)):
        Path("planet.py").write_text(f"G = {gravity}")
        importlib.invalidate_caches()
        train(seed, env=env)
        del sys.modules["swing"], sys.modules["planet"]
    assert [count for _, count in seeds()] == [2, 1]


def test_a_copy_is_one_run_and_a_seed_counts_once(tmp_path):
    fake_run(tmp_path / "runs" / "a", [1, 2, 3.123456789], init=str(tmp_path / "start"))
    shutil.copytree("runs/a", "runs/copy")
    main(["report", "runs", "-o", "all.jsonl"])
    shutil.copy("all.jsonl", "again.jsonl")
    (only,) = group = experiments(read_runs(["all.jsonl", "runs", "again.jsonl"]))
    assert len(only.runs) == 1 and tables.scores(group)[1][2:5] == ["1", "300", "3.12"]
    fake_run(tmp_path / "runs" / "rerun", [1, 2, 4], init=str(tmp_path / "start"))
    for paths in (["runs"], ["runs/rerun", "runs/a"]):
        group = experiments(read_runs(paths))
        assert tables.scores(group)[1][2:5] == ["1, and 1 left out", "300", "3.12"]
    assert tables.runs(experiments(read_runs(["runs"])))[2][-1] == "repeats the seed of a"


def test_a_summarized_run_is_a_seed_beside_a_folder(tmp_path):
    for seed, (folder, start) in enumerate([("old", "a"), ("runs/same", "a"), ("runs/other", "b")]):
        fake_run(tmp_path / folder, [1, 2, 3], seed=seed, init=str(tmp_path / start / "run"))
    main(["report", "old", "-o", "old.jsonl"])
    assert [count for _, count in seeds("old.jsonl", "runs")] == [1, 2]


def test_a_run_that_a_callback_stopped_has_its_score():
    run = train(0, steps=400, log_every=20, callbacks=[lambda _: True])
    assert run.stopped and not run.finished
    main(["report", "runs", "-o", "all.jsonl"])
    for path in ("runs", "all.jsonl"):
        group = experiments(read_runs([path]))
        assert group[0].finals() == [pytest.approx(run.eval_return, rel=1e-5)]
        assert tables.scores(group)[1][2:4] == ["1", f"{run.step} of 400"]
        assert tables.runs(group)[1][-1] == "stopped early"
    assert not tdrl.train("sac", resume=run, steps=run.step + 20).stopped


def test_an_earlier_evaluation_does_not_stand_in_for_the_last(tmp_path):
    fake_run(tmp_path / "runs" / "a", [1, 2, None])
    assert seeds() == [("sac", 0)]


def method(root, name, envs, returns):
    for env, score in zip(envs, returns, strict=True):
        for seed in range(2):
            folder = root / "runs" / f"{name}_{env}_{seed}"
            fake_run(folder, [0, 0, score + 10 * seed], env=env, seed=seed, name=name)


def across(*options):
    Path("page.md").unlink(missing_ok=True)
    main(["report", "runs", "-o", "page.md", *options])
    return [
        line for line in Path("page.md").read_text().splitlines() if line[:4] in ("| A ", "| B ")
    ]


def test_a_score_does_not_depend_on_the_other_rows(tmp_path):
    Path("scale.csv").write_text("env,low,high\nPendulum-v1,-1000,0\nHopper-v5,0,100\nAnt-v5,0,200")
    method(tmp_path, "A", GYM, (-500, 50, 100))
    method(tmp_path, "B", GYM, (-100, 20, 40))
    rows = across("--normalize", "scale.csv")
    assert rows[0].startswith("| A | 3 | 0.515 (") and rows[1].startswith("| B | 3 | 0.412 (")
    assert tables.across_envs(experiments(read_runs(["runs"]))) == []
    method(tmp_path, "failed", GYM, (-9000, -900, -900))
    assert across("--normalize", "scale.csv") == rows


def test_dm_control_needs_no_scales_and_a_row_says_what_it_lacks(tmp_path):
    method(tmp_path, "A", ("walker-walk", "cheetah-run"), (900, 100))
    method(tmp_path, "B", ("walker-walk", "cheetah-run", "hopper-hop", "Ant-v5"), (5, 5, 5, 9000))
    _, a, b = tables.across_envs(experiments(read_runs(["runs"])))
    assert a == ["A", "2", "505 (500 to 510)", "hopper-hop"] and b[:2] == ["B", "3"]


@pytest.mark.parametrize(
    "content",
    [
        "env,low,high\nant-v5,-1.5,20",
        "Expert;Env;Random;Paper\n20;Ant-v5;-1,5;none yet",
        "env,untrained,target\nAnt-v5,-1.5,2e1\nother,,",
    ],
)
def test_scales_as_people_type_them(content):
    Path("a.csv").write_text(content)
    assert read_scales(Path("a.csv"), ["Ant-v5"]) == {"Ant-v5": (-1.5, 20)}


@pytest.mark.parametrize("low", ["-1,200.5", "-1.200,5", "-1 200,5"])
def test_thousands_before_decimals(low):
    Path("a.csv").write_text(f"env;low;high\nAnt-v5;{low};1.500")
    assert read_scales(Path("a.csv"), ["Ant-v5"]) == {"Ant-v5": (-1200.5, 1.5)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("env,low,high\nAnt-v4,0,1", "no row for Ant-v5"),
        ("env,low,high\nAnt-v5,1,1", "a higher one under high"),
        ("env,a,b\nAnt-v5,5,1", "a higher one under b"),
        ("env,low,high\nAnt-v5,,1", "a number under low"),
        ("env,high\nAnt-v5,1", "columns env, low and high"),
    ],
)
def test_unfit_scales(content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(TdrlError, match=message):
        read_scales(Path("a.csv"), ["Ant-v5"])


def test_a_label_shows_what_differs(tmp_path):
    fake_run(tmp_path / "runs" / "a", [1, 2, 3])
    more = {"steps": 200, "init": "/a/long/way/to/the/folder/start", "catch_up": 50}
    fake_run(tmp_path / "runs" / "b", [1, 2], discount=0.9, **more)
    assert seeds()[1][0] == "sac discount=0.9 steps=200 init=...y/to/the/folder/start catch_up=50"
    for gravity in (2, 20):
        kwargs = {"shared": "x" * 99, "g": gravity}
        fake_run(tmp_path / "paper" / str(gravity), [1, 2, 3], preset="paper", env_kwargs=kwargs)
    labels = [label for label, _ in seeds("runs/a", "paper")]
    assert labels == ["sac preset=fast", "sac preset=paper env.g=2", "sac preset=paper env.g=20"]


def test_a_label_holds_across_envs_though_rules_set_some_values_by_env(tmp_path):
    for env, discount in (("walker-walk", 0.98), ("cheetah-run", 0.995)):
        fake_run(tmp_path / "on" / env, [1, 2, 3], env=env, discount=discount)
        fake_run(tmp_path / "off" / env, [1, 1, 1], env=env, task_rules=False)
    assert tables.across_envs(experiments(read_runs(["on", "off"])))[1:] == [
        ["sac task_rules=True (+1)", "2", "3"],
        ["sac task_rules=False (+1)", "2", "1"],
    ]


def test_each_of_many_ablations_is_labelled_by_its_own_change(tmp_path):
    changes = {"discount": 0.5, "lr": 0.5, "n_step": 7, "polyak": 0.5, "batch_size": 7}
    for name, value in changes.items():
        fake_run(tmp_path / "runs" / name, [1, 2, 3], **{name: value})
    assert {label for label, _ in seeds()} == {f"sac {k}={v}" for k, v in changes.items()}


def test_no_legend_covers_a_curve_or_leaves_the_picture(tmp_path):
    for number in range(35):
        name = f"_{number} " + "a long name " * (number % 9)
        fake_run(tmp_path / "runs" / str(number), [0, number, 3], name=name)
    figure = plot_experiments(experiments(read_runs(["runs"])))
    FigureCanvasAgg(figure).draw()
    legends = [axes.get_legend() for axes in figure.axes]
    assert sum(len(legend.get_texts()) for legend in legends) == 35
    for axes, legend in zip(figure.axes, legends, strict=True):
        assert len({line.get_color() for line in axes.lines}) == len(axes.lines)
        box = legend.get_window_extent()
        others = [
            each.get_window_extent() for each in (*figure.axes, *legends) if each is not legend
        ]
        assert not box.count_overlaps(others) and all(
            figure.bbox.contains(*c) for c in box.corners()
        )


def test_a_thinned_curve_is_even_and_keeps_its_ends():
    outline = Outline({"step": n, "time": n, "a": n, "b": n % 5000 or None} for n in range(9_999))
    assert [step for step, *_ in outline.points("a")] == [*range(0, 9_999, 8), 9_998]
    assert len(outline.points("b")) <= MAX_POINTS + 1 and outline.points("c") == []


def test_a_long_log_is_read_in_bounded_memory(tmp_path):
    fake_run(tmp_path / "run", [], steps=30_000)
    row = '{{"step": {0}, "time": {0}, "eval/return": {0}, "note": "' + "x" * 200 + '"}}\n'
    (log := Path("run/metrics.jsonl")).write_text("".join(map(row.format, range(1, 30_001))))
    size = log.stat().st_size
    tracemalloc.start()
    try:
        assert experiments(read_runs(["run"]))[0].finals() == [30_000]
        state = {"size": size - 1, "seconds": 0, "sums": {}, "latest": {}}
        MetricsLog(log).load_state_dict(state)
        assert sum(1 for _ in read_metrics(log)) == 29_999
        assert tracemalloc.get_traced_memory()[1] < size / 5
    finally:
        tracemalloc.stop()
    assert len(Result("run").metrics) == len(Result("run").curve("eval/return")) == 29_999
