"""Training with `--controller`, and what is done with such a run."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from tdrl import EpisodicBuffer, Result, load_policy, make_env, train
from tdrl.cli import main
from tdrl.errors import TdrlError
from tdrl.objectives.caution import Caution
from tdrl.results import compare, evaluate_run, export_policy
from tdrl.training.checkpoint import read_checkpoint
from tests.controlled import PI, Tank, own_loop
from tests.distributed import url_of
from tests.helpers import SMALL, differences, metrics, resume, small_config, small_run
from tests.results.test_c_export import Compiled

NAMES = {"env": "tests.controlled:Tank", "controller": "tests.controlled:PI"}
BRIEF = NAMES | {"learner": "eager", "steps": 120, "warmup": 60, "action_repeat": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return small_run(
        "sac", tmp_path_factory.mktemp("run"), history=2, lr=0.03, caution=0, catch_up=0, **BRIEF
    )


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ppo", "a2c", "trpo"])
def test_the_first_evaluation_is_the_controllers_own(algorithm, tmp_path):
    sizes = {} if algorithm in ("sac", "td3") else {"steps_per_batch": 8, "num_envs": 4}
    seeds = []

    class Noting(Tank):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    settings = BRIEF | sizes | {"env": Noting, "controller": Tank.controller, "eval_episodes": 1}
    first = metrics(small_run(algorithm, tmp_path, **settings))[0]
    returns = [own_loop(Tank.controller(), seed)[1] for seed in seeds if seed is not None]
    assert first["step"] == 0 and first["eval/return"] in [pytest.approx(r) for r in returns]


@pytest.mark.slow
def test_a_repeat_that_the_warm_up_decides_is_the_one_that_act_holds(tmp_path):
    oven = "tests.benchmarks.plants:Oven"
    settings = {"env": oven, "controller": f"{oven}.controller", "steps": 4200, "eval_episodes": 1}
    run = Result(small_run("sac", tmp_path, learner="eager", **settings))
    assert run.policy().spaces.held == run.config["action_repeat"] > 1
    assert run.curve("eval/return")[0][0] <= run.config["warmup"]


def test_a_real_plant_is_opened_once_for_the_policy_and_the_controller(tmp_path):
    opened = []

    def plant():
        opened.append(Tank())
        return opened[-1]

    settings = BRIEF | {"env": plant, "real": True, "eval_episodes": 1}
    run = Result(small_run("sac", tmp_path, **settings))
    assert len(opened) == 1 and len(opened[0].actions) % 12 == 0
    assert run.curve("eval/return")[0][0] == 0
    result = compare(run, "tests.controlled:shut", 2, env=plant)
    assert len(opened) == 2 and result.difference["length"].value == 0
    assert opened[1].actions[:24] == [0] * 24 and len(opened[1].actions) == 48


def test_the_buffer_holds_small_corrections_and_the_controllers_actions(run):
    buffer = EpisodicBuffer.open(run)
    steps = next(iter(buffer.episodes().blocks()))
    assert buffer.origin.controller == NAMES["controller"]
    starts = steps["observation"][steps["observation"][:, 1] == 0]
    assert len(starts) and torch.allclose(starts[:, 2], -1.25 * starts[:, 0])
    assert 0 < steps["action"].abs().median() < 1 and steps["action"].abs().max() <= 2


@pytest.mark.slow
def test_a_run_resumes_exactly_in_the_middle_of_episodes(tmp_path):
    settings = BRIEF | {"controller": "tests.controlled:Tank.controller", "eval_episodes": 0}
    whole = small_run("sac", tmp_path / "whole", **settings | {"steps": 300})
    stopped = train(
        small_config("sac", run_dir=tmp_path / "part", log_every=60, **settings | {"steps": 300}),
        callbacks=[lambda row: row["step"] >= 180],
    )
    assert stopped.step == 180
    assert not [key for key in differences(whole, resume("sac", stopped)) if key[0] != "episodes"]


def test_act_and_the_export_give_what_the_plant_got_in_training(run, tmp_path):
    env = make_env(Tank, 5, action_repeat=3, history=2, controller=PI)
    env.rollout(9, load_policy(run))
    wanted = env.episodes.batch.envs[0].env.actions
    assert not np.allclose(wanted, own_loop(Tank.controller(), 5)[0], atol=0.01)

    policy = load_policy(run, controller=NAMES["controller"])
    for _ in range(2):
        assert own_loop(policy.act, 5)[0] == pytest.approx(wanted, abs=1e-5)
        policy.act(Tank().reset()[0])
        policy.reset()
    policy, pi = load_policy(run), Tank.controller()
    given = own_loop(lambda seen: policy.act(seen, controller_action=pi(seen)), 5)[0]
    assert given == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(TdrlError, match="corrects a controller"):
        policy.act(Tank().reset()[0])

    interface = export_policy(policy, tmp_path / "policy.pt2")
    program, pi = torch.export.load(tmp_path / "policy.pt2").module(), Tank.controller()
    names, carried = list(interface["inputs"]), {}
    assert names[:3] == ["observation_level", "observation_time", "controller_action"]
    assert interface["action_repeat"] == 1

    def exported(seen):
        inputs = [torch.tensor(np.float32([x])) for x in (seen["level"], seen["time"], pi(seen))]
        is_init = torch.tensor([not carried])
        for name in names[3:-1] if not carried else ():
            width = int(interface["inputs"][name].strip("]").rpartition(" ")[2])
            carried[name] = torch.ones(1, width)
        action, *after = program(*inputs, *carried.values(), is_init)
        carried.update(zip(list(carried), after, strict=True))
        return action[0].numpy()

    assert own_loop(exported, 5)[0] == pytest.approx(wanted, abs=1e-4)


def test_a_stored_run_imports_no_controller(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for command in (["eval", str(run)], ["train", "--resume", str(run)]):
        with pytest.raises(SystemExit):
            main([*command, "--env", NAMES["env"]])
    with pytest.raises(TdrlError, match=r"pass: --controller tests\.controlled:PI"):
        evaluate_run(Result(run), env=NAMES["env"])
    assert evaluate_run(Result(run), 2, **NAMES)["length"].value == 4


@pytest.mark.slow
def test_corrections_are_reused_only_with_their_controller(run, tmp_path):
    plain = small_run("sac", tmp_path / "plain", **BRIEF | {"controller": None})
    for source in ("init", "buffer"):
        with pytest.raises(TdrlError, match=r"pass --controller tests\.controlled:PI"):
            train("sac", env=NAMES["env"], **{source: run})
        with pytest.raises(TdrlError, match="holds the env's own actions"):
            train("sac", **NAMES, **{source: plain})
    other = BRIEF | {"controller": "tests.controlled:shut", "buffer": run}
    with pytest.raises(TdrlError, match="--accept controller"):
        small_run("sac", tmp_path / "other", **other)
    cautious = small_run("sac", tmp_path / "cautious", **BRIEF)
    later = small_run("td3", tmp_path / "later", init=cautious, buffer=run, **BRIEF)
    steps = [
        read_checkpoint(each / "checkpoints/latest.safetensors")["caution"]
        for each in (cautious, later)
    ]
    assert steps[1]["earlier"] == steps[0]["steps"] > 1
    assert metrics(later)[0]["eval/return"] == pytest.approx(Result(cautious).eval_return, abs=1e-4)


def test_the_run_is_compared_with_its_own_controller_or_with_another(run, capsys):
    own, other = (compare(Result(run), f"tests.controlled:{name}", 4) for name in ("PI", "shut"))
    alone = compare(None, PI, 4, env=Tank)
    assert own.policy == other.policy == evaluate_run(Result(run), 4)
    assert own.controller["return"] == pytest.approx(alone.controller["return"])
    assert other.controller["return"].value < own.controller["return"].value
    main(["eval", str(run), "--controller", NAMES["controller"], "--episodes=4", "--json"])
    line = json.loads(capsys.readouterr().out)
    assert line["difference"]["return"] == own.difference["return"]._asdict()


@pytest.mark.slow
def test_the_c_file_adds_and_holds_the_correction(run, tmp_path):
    policy = load_policy(run, controller=PI)
    export_policy(policy, tmp_path / "policy.c")
    compiled, pi = Compiled(tmp_path), Tank.controller()
    compiled.reset()
    in_c = own_loop(lambda seen: compiled.step(seen["level"], seen["time"], pi(seen))[1], 5)
    assert in_c[0] == pytest.approx(own_loop(policy.act, 5)[0], abs=1e-4)


@pytest.mark.slow
def test_workers_run_the_controller(broker, tmp_path):
    run = small_run("sac", tmp_path, workers=1, broker=url_of(broker), **BRIEF)
    seen = next(iter(EpisodicBuffer.open(run).episodes().blocks()))["observation"]
    starts = seen[seen[:, 1] == 0]
    assert len(starts) and torch.allclose(starts[:, 2], -1.25 * starts[:, 0])


@pytest.mark.slow
def test_a_poor_controller_is_improved(tmp_path):
    settings = SMALL | NAMES | {"controller": "tests.controlled:shut", "learner": "compiled"}
    run = train("sac", steps=3000, warmup=300, action_repeat=1, run_dir=tmp_path, **settings)
    result = compare(run, settings["controller"])
    assert result.verdict == "policy"
    assert result.policy["return"].value > 0.6 * result.controller["return"].value


def test_an_actor_that_cannot_start_from_zero_is_refused(tmp_path):
    def actor():
        return torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Sigmoid())

    with pytest.raises(TdrlError, match="start from 0"):
        train("td3", actor=actor, run_dir=tmp_path, **BRIEF)


def test_caution_by_hand():
    caution, errors = Caution(3.0, earlier=10_000), torch.tensor([0.0, 1.0, 5.0, 10.0])
    terminated = torch.tensor([False, False, False, True])
    assert caution.row_weights(errors, terminated).tolist() == pytest.approx([1, 1, 0.8, 1])
    caution.set_steps(30_000)
    assert caution.penalty(torch.tensor([[0.5], [-0.5]]), errors) == 3 / 2 * 4 * 0.25
    # The witness's standard error is 20 / 200 for a whole correction, and these are half of one.
    action, squares = torch.tensor([[0.5], [-0.5]]), torch.tensor([800.0, 0.0])
    for witness, hidden in ((-1.0, 2.9), (1.95, 0), (5.0, 0)):
        gains = torch.tensor([[1.0, 1.0], [2.0, 4.0], [witness, witness]])
        assert caution.hidden_loss(action, gains, squares) == pytest.approx(hidden)


class Press(gymnasium.Env):
    """A faster feed earns more, but it jams now and then, which costs five times as much."""

    observation_space, action_space, num_costs = Box(0, 1, (1,)), Box(0, 1, (1,)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        jams = self.np_random.random() < 0.1 * max(action[0] - 0.5, 0)
        return np.float32([0]), float(action[0]) - 50 * jams, False, False, {}


@pytest.mark.slow
def test_a_correction_takes_no_risk_of_rare_large_losses(tmp_path):
    def steady(_):
        return 0.5

    settings = {"steps": 12_000, "max_episode_steps": 200, "caution": 0.5, "video": False}
    run = train("sac", env=Press, controller=steady, run_dir=tmp_path, **settings)
    feed = load_policy(run.path, controller=steady).act([0])[0]
    assert feed < 0.515
