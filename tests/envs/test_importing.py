"""Envs from files whose names, or whose neighbours' names, are taken."""

import sys

import gymnasium
import pytest

from tdrl import TdrlError, importing, make_env
from tests.envs.test_native import SHORT
from tests.helpers import metrics, small_run

FORMS = {
    "own": "def make():\n    return Counter(length={length})",
    "neighbour": "from sizes import LENGTH\ndef make():\n    return Counter(length=LENGTH)",
    "lazy": "def make():\n    import sizes\n    return Counter(length=sizes.LENGTH)",
    "id": "import gymnasium\ngymnasium.register('Task-v0', Counter, kwargs=dict(length={length}))",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(importing, "_folders", {})
    monkeypatch.setattr(importing, "_folder_of", {})
    yield
    gymnasium.registry.pop("Task-v0", None)
    for name in ("task", "sizes"):
        sys.modules.pop(name, None)


def write(folder, form, length, name="task"):
    folder.mkdir(exist_ok=True)
    (folder / "sizes.py").write_text(f"LENGTH = {length}")
    code = FORMS[form].format(length=length)
    (folder / f"{name}.py").write_text(f"from tests.toys import Counter\n{code}")


def test_a_run_trains_on_one_file_and_evaluates_on_its_namesake(tmp_path):
    write(tmp_path / "easy", "own", 3)
    write(tmp_path / "hard", "own", 7)
    small_run("sac", "run", env="easy/task.py:make", eval_env="hard/task.py:make", **SHORT)
    assert [metrics("run")[-1][f"{kind}/length"] for kind in ("train", "eval")] == [3, 7]


IN_STEP = """from tests.toys import Counter
class Task(Counter):
    def step(self, action):
        import sizes
        observation, _, *rest = super().step(action)
        return observation, float(sizes.LENGTH), *rest
def make():
    return Task(length=2)
"""


def test_each_env_of_a_run_imports_its_own_neighbour_while_it_steps(tmp_path):
    for folder, reward in {"easy": 3, "hard": 7}.items():
        write(tmp_path / folder, "own", reward)
        (tmp_path / folder / "task.py").write_text(IN_STEP)
    envs = {"env": "easy/task.py:make", "eval_env": "hard/task.py:make"}
    small_run("sac", "run", **envs | SHORT | {"steps": 120, "eval_every": 40, "log_every": 40})
    assert [(row["train/return"], row["eval/return"]) for row in metrics("run")] == [(6, 14)] * 3
    assert sys.path.count(str(tmp_path / "hard")) == 1


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("form", FORMS)
def test_each_folder_has_its_own_modules(form, tmp_path):
    lengths = {"easy/task.py": 3, "hard/task.py": 7, "task.py": 4}
    for file, length in lengths.items():
        write((tmp_path / file).parent, form, length)
    for file in [*lengths, *lengths]:
        env = make_env(f"{file}:{'Task-v0' if form == 'id' else 'make'}")
        assert len(env.rollout(9)) == lengths[file]


def test_a_module_of_the_working_folder_is_not_taken_for_a_files_namesake(tmp_path):
    write(tmp_path, "neighbour", 4)
    write(tmp_path / "hard", "neighbour", 7)
    names = ["hard/task.py:make", "task:make"] * 2
    assert [len(make_env(name).rollout(9)) for name in names] == [7, 4] * 2


def test_a_file_may_have_the_name_of_an_installed_module(tmp_path):
    write(tmp_path / "mine", "own", 6, name="random")
    assert len(make_env("mine/random.py:make").rollout(9)) == 6
    assert hasattr(sys.modules["random"], "shuffle")
    with pytest.raises(TdrlError, match="there is no file"):
        make_env("other/random.py:make")
