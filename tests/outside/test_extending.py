"""Five methods from outside the package: each is short, does what it says, and resumes exactly."""

import runpy
import sys
from itertools import pairwise

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

import tdrl
from tdrl.cli import main
from tdrl.learners.eager import named_tensors
from tests.helpers import differences, metrics
from tests.outside.examples import COMMANDS, SOURCES, example
from tests.training.test_resume import Crash, crash_at

TINY = {"env": "tests.toys:Drift", "hidden": (16, 16), "batch_size": 20, "num_envs": 2}
TINY |= {"steps": 240, "checkpoint_every": 60, "log_every": 40, "learner": "eager"}
TINY |= {"eval_episodes": 1, "video": False}
SAC = TINY | {"warmup": 40, "updates_per_step": 0.2, "anneal_steps": 240}
PPO = TINY | {"steps_per_batch": 10, "epochs": 2}


def train_and_resume(kind, folder, monkeypatch, watch, observers=(), **settings):
    """Train once under `watch`, and once with a crash. Both must end alike."""
    tdrl.train(kind, run_dir=folder / "whole", observers=[*observers, watch], **settings)
    crash_at(monkeypatch, 150)
    with pytest.raises(Crash):
        tdrl.train(kind, run_dir=folder / "resumed", observers=observers, **settings)
    assert tdrl.Result(folder / "resumed").step < settings["steps"]
    tdrl.train(kind, resume=folder / "resumed", env=settings["env"], observers=observers)
    assert differences(folder / "resumed", folder / "whole") == []
    assert metrics(folder / "resumed") == metrics(folder / "whole")


class Watch(tdrl.Observer):
    """Keeps the collected batches, what the learner got, and the weights after each batch."""

    def on_start(self, run):
        self.agent, self.batches, self.learned, self.weights = run.agent, [], [], {}
        name = "start" if run.agent.rollouts is None else "learn"
        learn = getattr(run.agent.learner, name)

        def noting(rows):
            self.learned.append(rows.clone())
            return learn(rows)

        setattr(run.agent.learner, name, noting)
        self.on_step(run)

    def on_batch(self, run, batch):
        self.batches.append(batch.clone())

    def on_step(self, run):
        tensors = named_tensors(run.agent.loss)
        self.weights[run.step] = {name: x.detach().clone() for name, x in tensors.items()}


def expert_data(path):
    """Episodes of Drift in which every action is 0.9."""
    env = tdrl.make_env(TINY["env"], seed=0)
    expert = TensorDictModule(lambda x: torch.full_like(x, 0.9), ["observation"], ["action"])
    with tdrl.EpisodicBuffer(path, 1000, drop=["is_init"]) as buffer:
        for _ in range(20):
            buffer.extend(env.rollout(20, expert))
    return str(path)


def test_each_is_under_40_lines_and_imports_only_public_names():
    assert SOURCES.keys() == {"rnd", "gail", "muon", "resets", "chunks"}
    for name, source in SOURCES.items():
        assert len(source.splitlines()) < 40, name
        for words in (line.replace(",", "").split() for line in source.splitlines()):
            if words[:1] == ["from"] and words[1].startswith("tdrl"):
                example(name)
                assert set(words[3:]) <= set(sys.modules[words[1]].__all__)


@pytest.mark.parametrize("name", SOURCES)
def test_each_command_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = example(name).__file__
    short = "--steps 40 --num-envs 2 --steps-per-batch 10 --batch-size 10 --learner eager"
    short += " --eval-episodes 0 --no-video" + " --warmup 20" * ("PPO" not in SOURCES[name])
    if name == "gail":
        main(f"train sac --env Pendulum-v1 --run-dir runs/expert {short}".split())
    program, *words = COMMANDS[name] + short.split()
    if program == "tdrl":
        main(words)
    else:
        monkeypatch.setattr(sys, "argv", [script, *words[1:]])
        runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out.count("Trained for") == 1 + (name == "gail")


def test_rnd(tmp_path, monkeypatch):
    settings = PPO | {"bonus": 5.0, "scale_rewards": False}
    train_and_resume(example("rnd").RNDConfig, tmp_path, monkeypatch, watch := Watch(), **settings)
    pairs = zip(watch.learned, watch.batches, strict=True)
    bonuses = [learned["next", "reward"] - played["next", "reward"] for learned, played in pairs]
    assert all((bonus > 0).all() for bonus in bonuses)
    assert bonuses[-1].mean() < bonuses[0].mean() / 2

    seen, rnd = watch.batches[-1], watch.agent.rewards.own
    assert_close(bonuses[-1], 5 * rnd.error(seen))
    unseen = seen.clone().set(("next", "observation"), seen["next", "observation"] + 5)
    assert rnd.error(unseen).mean() > 5 * rnd.error(seen).mean()


def test_gail(tmp_path, monkeypatch):
    settings = SAC | {"expert": expert_data(tmp_path / "expert"), "n_step": 1, "steps": 600}
    settings |= {"updates_per_step": 0.5, "novelty_bonus": 0.0, "lr": 3e-3, "anneal_steps": None}
    kind = example("gail").GAILConfig
    train_and_resume(kind, tmp_path, monkeypatch, watch := Watch(), **settings)
    rows = watch.learned[-1]
    assert (rows["next", "reward"] > 0).all()  # the env's are all negative
    assert tdrl.Result(tmp_path / "whole").last("train/return") < 0
    # The env pays for steering back to 0 from here, and the expert steers away.
    assert tdrl.load_policy(tmp_path / "whole").act([0.5]) > 0.3


def test_muon(tmp_path, monkeypatch):
    settings = SAC | {"final_lr": 0.5, "actor_every": 1, "updates_per_step": 0.1}
    kind = example("muon").MuonConfig
    train_and_resume(kind, tmp_path, monkeypatch, watch := Watch(), **settings)
    muon, adam = (each.param_groups[0] for each in watch.agent.optimizers)
    share = 1 - 0.5 * (230 - 120) / 120
    assert (muon["lr"], adam["lr"]) == pytest.approx((0.02 * share, 1e-3 * share))

    before, after = watch.weights[70], watch.weights[80]  # one update apart
    moves = {name: after[name] - before[name] for name in before if "target" not in name}
    matrices = [x for x in moves.values() if x.ndim > 1 and min(x.shape[-2:]) > 1]
    assert {x.ndim for x in matrices} == {2, 3} and moves["log_alpha"] != 0
    for move in matrices:  # whatever the gradient's size, its main direction moves by about lr
        assert ((torch.linalg.matrix_norm(move, 2) / 0.02 - 0.95).abs() < 0.3).all()


@pytest.mark.parametrize("learner", ["eager", "compiled"])
def test_resets(learner, tmp_path, monkeypatch):
    resets, watch = example("resets").Resets(120), Watch()
    train_and_resume("sac", tmp_path, monkeypatch, watch, [resets], **SAC | {"learner": learner})
    assert watch.agent.learner.mode == learner
    for network in ("actor_params", "critic_params", "target_critic_params"):
        names = [name for name in watch.weights[0] if name.startswith(network)]
        flat = [torch.cat([each[n].flatten() for n in names]) for each in watch.weights.values()]
        moves = [(after - before).abs().mean() for before, after in pairwise(flat)]
        assert [index for index, move in enumerate(moves, 1) if move > 0.02] == [12]
    updates = {int(state["step"]) for state in watch.agent.optimizer.state.values()}
    assert max(updates) == 120 * 0.2


def test_action_chunks(tmp_path, monkeypatch):
    kind = example("chunks").ChunkConfig
    train_and_resume(kind, tmp_path, monkeypatch, watch := Watch(), chunk=3, **PPO)
    for steps in torch.cat(watch.batches, 1).unbind(0):
        place = 0
        for step in steps.unbind(0):
            place = 0 if step["is_init"] else place % 3
            if place == 0:
                plan = step["sample"].clamp(-1, 1)
            assert_close(step["action"][0], plan[place])
            place += 1
