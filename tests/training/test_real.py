"""Runs with `real`, as the plant sees them."""

import gc
import os
import signal
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest
from torchrl.collectors import Collector
from torchrl.envs import StepCounter, TransformedEnv

import tdrl
from tdrl import EpisodicBuffer, Observer, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.errors import DivergedError, EnvError
from tdrl.training import Interrupted, Run
from tdrl.training.off_policy import OffPolicyLoop
from tdrl.training.on_policy import OnPolicyLoop
from tests import goal_envs, tank
from tests.helpers import differences, metrics, small_config, start_python
from tests.tank import Tank, calls, episodes, lateness

TANK = "tests.tank:Tank"
QUICK = {"real": True, "learner": "eager", "steps": 45, "warmup": 20, "eval_episodes": 1}
PERIOD = 0.002
clocks = pytest.mark.parametrize("period", [None, PERIOD])


@pytest.fixture(autouse=True)
def _new_record():
    calls.clear()


def train(run_dir, algorithm="sac", env=TANK, observers=(), **settings):
    config = small_config(algorithm, run_dir=run_dir, env=env, **QUICK | settings)
    return tdrl.train(config, observers=observers)


def lengths():
    return [len(steps) for steps in episodes()]


def stored_actions(run_dir):
    return EpisodicBuffer.open(run_dir)[:]["action"].flatten().tolist()


def actions_of(played):
    return [step.action for steps in played for step in steps]


class At(Observer):
    """Does something once, when the run has reached a step."""

    def __init__(self, step, deed):
        self.step, self.deed = step, deed

    def on_step(self, run):
        if self.deed and run.step >= self.step:
            deed, self.deed = self.deed, None
            deed(run)


class Patient(Tank, Observer):
    """Its reset lasts until the run has caught up, however busy the machine is."""

    def on_start(self, run):
        self.run = run

    def reset(self, **options):
        while self.run.step + 5 <= self.run.source.source.taken:
            time.sleep(PERIOD)
        return super().reset(**options)


def test_default_settings_open_one_handle_and_take_no_other_step(tmp_path):
    tdrl.train("sac", env=Tank, real=True, steps=23, learner="eager", run_dir=tmp_path)
    assert lengths() == [10, 10, 3] + [10] * 10
    assert stored_actions(tmp_path) == actions_of(episodes()[:3])


def test_a_finished_run_leaves_the_signals_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    train(tmp_path, steps=3, eval_episodes=0)
    assert signal.getsignal(signal.SIGTERM) is before


def test_an_instance_is_not_copied_and_its_wrappers_are_not_tried(tmp_path):
    class Own(gymnasium.Wrapper):
        pass

    train(tmp_path, env=Own(Tank(switch=True)), algorithm="dqn", steps=40)
    assert lengths() == [10] * 5  # no reset follows the last episode


@clocks
def test_evaluation_takes_whole_episodes_of_its_own(period, tmp_path):
    env = Patient()
    train(tmp_path, "sac", env, [env], period=period, eval_every=12, eval_episodes=2, steps=55)
    played, stored = episodes(), stored_actions(tmp_path)
    trained = [steps for steps in played if steps[0].action in stored]
    assert actions_of(trained) == stored
    assert [len(steps) for steps in trained] == [10] * 5 + [5]
    evaluations = [row["eval/length"] for row in metrics(tmp_path) if "eval/length" in row]
    assert len(evaluations) >= (3 if period else 5)
    assert [len(steps) for steps in played if steps not in trained] == [10] * 2 * len(evaluations)
    clock = EpisodicBuffer.open(tmp_path)[:]["next", "observation"][:, 2] * 10
    assert clock.round().tolist() == (list(range(1, 11)) * 6)[:55]


@clocks
def test_a_resumed_run_is_still_real_and_starts_a_new_episode(period, tmp_path):
    train(tmp_path, period=period, steps=25)
    before = stored_actions(tmp_path)
    calls.clear()
    tdrl.train("sac", resume=tmp_path, steps=40)
    assert lengths() == [10, 5, 10]
    assert stored_actions(tmp_path) == before + actions_of(episodes()[:2])
    after = EpisodicBuffer.open(tmp_path)[:]["next"]
    assert after["truncated"].nonzero()[:, 0].tolist()[:4] == [9, 19, 24, 34]
    assert len(after["observation"][:, 1].unique()) == 5  # each has a target of its own
    assert metrics(tmp_path)[-1].get("clock/steps") == (period and 60)
    calls.clear()
    with pytest.raises(TdrlError, match="started with --real"):
        tdrl.train("sac", resume=tmp_path, steps=50, real=False)
    assert not calls


@pytest.mark.parametrize(
    "settings",
    [
        *({"num_envs": 4}, {"workers": 1}, {"video": True}, {"video_every": 10}),
        *({"eval_env": TANK}, {"subprocess_envs": True}, {"simulator": "envpool"}),
        *({"broker": "amqp://127.0.0.1"}, {"seeds": 2}, {"sweep": {"lr": [1e-3, 1e-4]}}),
        {"real": False, "period": 0.01},
    ],
    ids=str,
)
def test_what_contradicts_it_is_refused_before_the_plant_is_opened(settings, tmp_path):
    with pytest.raises(TdrlError, match="--real"):
        tdrl.train("sac", env=TANK, run_dir=tmp_path, **{"real": True} | settings)
    assert not calls


def test_a_refusal_closes_the_plant(tmp_path):
    class Odd(Tank):
        observation_space = gymnasium.spaces.Text(3)

    batch = lambda: gymnasium.vector.SyncVectorEnv([Tank])  # noqa: E731
    for algorithm, env in (("dqn", Tank), ("sac", Odd), ("sac", batch)):
        calls.clear()
        with pytest.raises(TdrlError):
            train(tmp_path, algorithm, env)
        assert lengths() == []


@pytest.mark.parametrize("settings", [{}, {"eval_episodes": 1}])
def test_a_port_that_opens_once_is_told_of_the_flag(settings, tmp_path):
    class Port(Tank):
        def __init__(self):
            if calls:
                raise OSError("The port is busy.")
            super().__init__()

    with pytest.raises(TdrlError, match=r"port is busy.*--real"):
        tdrl.train("sac", env=Port, run_dir=tmp_path, **settings)


def fail(_):
    raise ZeroDivisionError


def diverge(run):
    next(run.agent.loss.parameters()).data.fill_(np.nan)
    raise DivergedError("It is lost.")


@pytest.mark.slow
@clocks
@pytest.mark.parametrize(
    ("error", "deed"),
    [
        (EnvError, None),
        (ZeroDivisionError, fail),
        (DivergedError, diverge),
        (Interrupted, lambda _: signal.raise_signal(signal.SIGINT)),
        (Interrupted, lambda _: signal.raise_signal(signal.SIGTERM)),
    ],
)
def test_however_a_run_ends_the_plant_is_closed_and_no_step_is_lost(error, deed, period, tmp_path):
    kwargs = {} if deed else {"fails_at": 28}
    pause = At(25, lambda _: time.sleep(10 * PERIOD))  # for steps to pile up
    with pytest.raises(error):
        train(
            tmp_path, steps=999, period=period, env_kwargs=kwargs, observers=[pause, At(25, deed)]
        )
    taken = actions_of(episodes())
    assert stored_actions(tmp_path) == taken
    assert len(taken) >= 25
    assert "tdrl plant" not in [thread.name for thread in threading.enumerate()]
    if error is not DivergedError:
        calls.clear()
        tdrl.train("sac", resume=tmp_path, steps=len(taken) + 3, eval_episodes=0)
        assert lengths() == [3]


@pytest.mark.slow
def test_a_stop_keeps_the_steps_that_were_taken_ahead(tmp_path):
    pause, stop = At(10, lambda _: time.sleep(20 * PERIOD)), At(10, lambda run: run.stop())
    train(tmp_path, period=PERIOD, steps=999, observers=[pause, stop])
    stored = stored_actions(tmp_path)
    assert stored == actions_of(episodes()[:-1])
    assert [row["step"] for row in metrics(tmp_path) if "eval/return" in row] == [len(stored)]


@pytest.mark.slow
def test_a_signal_ends_an_evaluation_at_once(tmp_path):
    class Signalling(Tank):
        def step(self, action):
            if len(calls) == 15:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    with pytest.raises(Interrupted):
        train(tmp_path, env=Signalling, steps=10, eval_episodes=5)
    assert lengths() == [10, 3]


@pytest.mark.slow
def test_the_plant_does_not_wait_for_a_learner_that_is_held_up(tmp_path, monkeypatch, caplog):
    def wait_for_the_last_step(_):
        deadline = time.monotonic() + 60
        while sum(call.name == "step" for call in calls) < 100 and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr("tdrl.training.plants._SECONDS_BEHIND", 20 * PERIOD)
    before, seen = (sys.getswitchinterval(), gc.get_threshold()), []
    observers = [At(25, wait_for_the_last_step), At(25, lambda _: seen.append(len(calls)))]
    observers.append(At(100, lambda run: seen.append(run.agent.learner.updates)))
    train(tmp_path, period=PERIOD, steps=100, updates_per_step=1.0, observers=observers)
    assert seen[0] == 1 + 10 + 100
    assert len(stored_actions(tmp_path)) == 100
    skipped = metrics(tmp_path)[-1]["clock/skipped_updates"]
    assert 0 < skipped == 80 - seen[1]
    assert "does not keep up" in caplog.text
    assert (sys.getswitchinterval(), gc.get_threshold()) == before


def test_every_frame_keeps_the_period_and_late_ones_are_counted(tmp_path):
    class Stalling(Tank):
        def step(self, action):
            result = super().step(action)
            time.sleep(0.1 if len(calls) == 5 else 0)
            return result

    train(tmp_path, env=Stalling, period=0.01, action_repeat=2, steps=30)
    late = lateness([step for steps in episodes() for step in steps], 0.01)
    assert len(late) == 39
    assert np.sum(late < -0.003) <= 2  # a busy machine may hold the mock up before it notes a time
    last = metrics(tmp_path)[-1]
    assert last["clock/steps"] == 40
    assert last["clock/late_steps"] >= 1
    assert last["clock/max_lateness"] > 0.08


@pytest.mark.slow
def test_the_plant_acts_with_what_is_learned(tmp_path):
    def open_the_valve(run):
        run.agent.explorer.policy.module.actor.net[-1].bias.data.fill_(50)
        run.share_policy()
        opened.append(sum(call.name == "step" for call in calls))

    opened, env = [], Patient()
    settings = {"warmup": 0, "steps": 60, "updates_per_step": 0.001}
    train(tmp_path, "td3", env, [env, At(5, open_the_valve)], period=PERIOD, **settings)
    actions = stored_actions(tmp_path)
    assert np.mean(actions[opened[0] + 2 :]) > 0.85 > np.mean(actions[:5])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "dqn", "ppo"])
def test_all_is_traced_before_the_first_step(algorithm, tmp_path):
    class Traces(Observer):
        def on_start(self, run):
            learner = getattr(run.agent.learner, "learner", run.agent.learner)
            made.append(lambda: (learner._traces.made, learner.mode, learner.updates > 0))

    class Watched(Tank):
        def note(self, name, action=None):
            super().note(name, action)
            if name != "open":
                made.append(made[0]())

    made, kwargs = [], {"switch": algorithm == "dqn"}
    settings = {"env_kwargs": kwargs, "steps": 100, "learner": "traced"}
    settings |= {"steps_per_batch": 40} if algorithm == "ppo" else {}
    train(tmp_path / "model", algorithm, real=False, **settings)
    calls.clear()
    settings |= {"init": tmp_path / "model", "period": PERIOD, "observers": [Traces()]}
    train(tmp_path / "plant", algorithm, Watched, **settings)
    assert made[1][0] == made[-1][0] > 0
    assert made[-1][1:] == ("traced", True)
    assert not made[1][2]
    assert lengths() == [10] * 12  # the policy of the model is evaluated first
    assert "eval/return" in (first := metrics(tmp_path / "plant")[0])
    assert first["step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_the_rehearsal_leaves_no_trace(algorithm, tmp_path, monkeypatch):
    settings = {"steps_per_batch": 32, "steps": 70, "epochs": 2} if algorithm == "ppo" else {}
    train(tmp_path / "a", algorithm, **settings)
    for loop in (OffPolicyLoop, OnPolicyLoop):
        monkeypatch.setattr(loop, "rehearse", lambda *_: None)
    train(tmp_path / "b", algorithm, **settings)
    assert not differences(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_an_on_policy_run_takes_exactly_its_steps(tmp_path):
    train(tmp_path, "ppo", period=PERIOD, steps=75, steps_per_batch=32, record=True, epochs=2)
    assert stored_actions(tmp_path) == actions_of(episodes()[:-1])
    assert lengths() == [10] * 7 + [5, 10]


def test_one_env_collects_the_rollout_of_many(capsys):
    for steps, length in ((1_000_000, 2_048), (4_000, 384), (100, 128)):
        tdrl.train("ppo", env=TANK, real=True, steps=steps, print_config=True)
        assert f"steps_per_batch = {length} " in capsys.readouterr().out


@pytest.mark.slow
def test_goals_are_relabelled_with_the_one_instance(tmp_path):
    def build():
        calls.append("open")
        return goal_envs.BitFlip()

    train(tmp_path, env=build, her=True)
    assert calls == ["open"]


def test_a_mask_in_info_is_refused_before_any_step(tmp_path):
    class Masked(Tank):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": [1, 0]}

    with pytest.raises(TdrlError, match=r"action_masks\(\)"):
        train(tmp_path, "dqn", Masked(switch=True))
    assert lengths() == [0]


@pytest.mark.slow
def test_a_script_has_to_use_the_run_s_collector(tmp_path):
    def script(folder, collector):
        config = small_config("sac", env=TANK, run_dir=tmp_path / folder, period=PERIOD, **QUICK)
        with Run[SACConfig](config) as run:
            agent, env = (
                run.config.build(run.spaces),
                TransformedEnv(run.make_env(), StepCounter(4)),
            )
            run.train(agent, collector(run, env, agent.explorer), run.open_buffer())

    with pytest.raises(TdrlError, match=r"run\.make_collector"):
        script("a", lambda _, env, policy: Collector(env, policy, frames_per_batch=5))
    assert lengths() == []
    calls.clear()
    script("b", lambda run, env, policy: run.make_collector(policy, env=env))
    assert lengths() == [4] * 11 + [1, 10]


@pytest.mark.slow
def test_eval_and_init_remember_the_plant_and_check_takes_no_action(tmp_path, capsys):
    train(run := tmp_path / "run", period=PERIOD, steps=5)
    calls.clear()
    main(["eval", str(run), "--episodes", "3"])
    assert lengths() == [10] * 3
    assert lateness(episodes()[0], PERIOD).mean() > -PERIOD / 2
    calls.clear()
    config = tdrl.train(
        "sac", init=run, env=TANK, steps=5, learner="eager", run_dir=tmp_path / "b"
    ).config
    assert (config["real"], config["period"], lengths()) == (
        True,
        PERIOD,
        [10] * 10 + [5] + [10] * 10,
    )
    calls.clear()
    main(["eval", str(run), "--episodes", "3", "--no-real"])
    assert [call.name for call in calls].count("open") == 3
    calls.clear()
    main(["check", TANK, "--real"])
    assert lengths() == []
    assert "3 numbers" in capsys.readouterr().out


@pytest.mark.slow
def test_sigterm_closes_the_plant_of_an_evaluation(tmp_path):
    train(tmp_path / "run", steps=5, real=False)
    flags = ["--real", "--period", 0.05, "--env-kwargs", f"log={(log := tmp_path / 'log')}"]
    child = start_python("-m", "tdrl", "eval", tmp_path / "run", *flags)
    while child.poll() is None and not (log.exists() and "step" in log.read_text()):
        time.sleep(0.05)
    os.kill(child.pid, signal.SIGTERM)
    assert child.wait() == 128 + signal.SIGTERM, child.communicate()[1]
    assert len(episodes([tank.Call(name, 0) for name in log.read_text().split()])) >= 1


@pytest.mark.slow
def test_a_plant_s_data_is_evaluated_on_one_handle(tmp_path):
    train(run := tmp_path / "run", steps=40)
    calls.clear()
    settings = {"buffer": run, "env": TANK, "steps": 10, "eval_episodes": 2, "learner": "eager"}
    with pytest.raises(TdrlError, match="--real is for one run"):
        tdrl.train("bc", seeds=2, run_dir=tmp_path / "group", **settings)
    tdrl.train("bc", run_dir=tmp_path / "bc", **settings)
    assert lengths() == [10, 10]


@pytest.mark.slow
def test_a_signal_does_not_wait_for_a_long_period(tmp_path):
    class Signalling(Tank):
        def step(self, action):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            return super().step(action)

    with pytest.raises(Interrupted):
        train(tmp_path, env=Signalling, period=3_600)
    assert stored_actions(tmp_path) == actions_of(episodes())
    assert lengths() == [1]


@pytest.mark.slow
def test_the_same_command_goes_on_with_a_run(tmp_path):
    flags = ["train", "a2c", "--env", TANK, "--real", "--learner", "eager", "--eval-episodes", "1"]
    flags += ["--run-dir", str(tmp_path), "--resume-if-exists"]
    main([*flags, "--steps", "25"])
    calls.clear()
    main([*flags, "--steps", "260"])
    assert lengths() == [10] * 23 + [5, 10]


@pytest.mark.slow
def test_a_second_start_of_a_run_that_is_going_opens_no_handle(tmp_path):
    def start_again(_):
        with pytest.raises(TdrlError, match="still going"):
            tdrl.train("sac", resume=tmp_path)
        with pytest.raises(TdrlError, match="already in use"):
            train(tmp_path)

    train(tmp_path, steps=10, observers=[At(5, start_again)])
    assert lengths() == [10, 10]


@pytest.mark.slow
def test_a_controller_is_corrected_and_compared_on_the_one_handle(tmp_path, capsys):
    train(tmp_path, controller=(name := "tests.tank:controller"), period=PERIOD)
    assert lengths() == [10] * 5 + [5, 10]
    assert np.ptp(actions_of(episodes()[:1])) == 0  # the start is the controller's, and evaluated
    assert all(np.ptp(actions_of([steps])) <= 0.2 for steps in episodes())
    calls.clear()
    main(["eval", str(tmp_path), "--controller", name, "--episodes", "2"])
    assert lengths() == [10] * 4
