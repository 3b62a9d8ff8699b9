"""Every cell of the table in docs/algorithms/README.md."""

import pytest

from tdrl import TdrlError, load_policy
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tests.distributed import url_of, worker_thread
from tests.helpers import ROOT, metrics, small_run
from tests.masked_envs import Doors, Secret
from tests.own_envs import Guess, Team


def cells():
    page = (ROOT / "docs" / "algorithms" / "README.md").read_text()
    table = page.split("## What each supports")[1].split("\n## ")[0]
    header, _, *rows = (
        line.strip("| ").split(" | ") for line in table.splitlines() if line[:1] == "|"
    )
    return [
        (name.strip("`"), column, answer == "yes")
        for names, *answers in rows
        for name in names.split(", ")
        for column, answer in zip(header[1:], answers, strict=True)
    ]


def test_the_table_has_every_algorithm():
    assert {name for name, *_ in cells()} == set(ALGORITHMS)


COLUMNS = {
    "Box": {"action": "continuous", "view": "nested"},
    "Discrete": {"action": "discrete", "view": "nested"},
    "MultiDiscrete, MultiBinary": {"action": "multi-discrete"},
    "Mixed": {"action": "mixed"},
    "Images": {"view": "both"},
}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "column", "works"), cells())
def test_a_cell(algorithm, column, works, tmp_path, request):
    kind, env = ALGORITHMS[algorithm], Team if column == "Agents" else Guess
    kwargs = {"action": "discrete" if algorithm == "dqn" else "continuous"} | COLUMNS.get(
        column, {}
    )
    if column in ("Masks", "Privileged"):
        env, kwargs = Doors if column == "Masks" else Secret, {}
    name, run_dir = f"{env.__module__}:{env.__name__}", tmp_path / f"cell-{algorithm}-run"
    settings = {"env": name, "env_kwargs": kwargs, "steps": 32, "num_envs": 2, "steps_per_batch": 8}
    settings |= {"batch_size": 8, "learner": "eager", "eval_episodes": 1, "warmup": 0}
    if column == "Privileged":
        settings["privileged"] = "secret"
    if kind.offline:
        settings["buffer"] = small_run("ppo", tmp_path / "data", record=True, epochs=1, **settings)
        settings["steps"] = 8
    elif not issubclass(kind, OnPolicyConfig):
        settings |= {"warmup": 16, "updates_per_step": 0.125}
    if column == "Memory":
        settings["recurrent"] = "gru"
    if column == "RabbitMQ":
        settings["broker"] = url_of(request.getfixturevalue("broker"))
    if not works:
        with pytest.raises(
            TdrlError, match=rf"{algorithm} does not take .* use: \w|workers do not"
        ):
            small_run(algorithm, run_dir, **settings)
        return
    if column == "RabbitMQ":
        worker_thread(settings["broker"], run_dir.name, env=name, env_kwargs=kwargs)
    small_run(algorithm, run_dir, **settings)
    assert any(key.startswith("train/loss") for key in metrics(run_dir)[-1])
    simulator = env(**kwargs)
    simulator.step(load_policy(run_dir).act(simulator.reset(seed=0)[0]))  # it checks the action
