import math

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector

from tdrl import EpisodicBuffer, make_env
from tdrl.envs.simulators.mujoco_setup import import_suite
from tdrl.model_based import (
    DynamicsLoss,
    EnsembleFitter,
    ImaginedReplay,
    ProbabilisticEnsemble,
    imagine,
    known_termination,
)
from tests import toys
from tests.helpers import metrics, small_config, small_run


@pytest.mark.parametrize(
    "robot", ["Hopper", "Walker2d", "HalfCheetah", "Ant", "Humanoid", "InvertedPendulum"]
)
def test_termination_functions_match_the_envs_own_flag(robot):
    import_suite()
    env, random = gymnasium.make(f"{robot}-v5").unwrapped, np.random.default_rng(0)
    env.action_space.seed(0)
    observations, flags = [], []
    for seed in range(150):
        env.reset(seed=seed)
        # Thrown about, so that every threshold is met from both sides.
        spread = random.choice([0.05, 0.3, 0.8])
        env.set_state(env.data.qpos + random.normal(0, spread, env.model.nq), env.data.qvel)
        for _ in range(4):
            observation, _, terminated, *_ = env.step(env.action_space.sample())
            observations.append(observation)
            flags.append(terminated)
    ours = known_termination(f"{robot}-v5")(torch.tensor(np.array(observations)).float())
    assert ours.tolist() == flags
    assert 0.1 < np.mean(flags) < 0.9 or robot == "HalfCheetah"


def test_the_likelihood_by_hand():
    model = ProbabilisticEnsemble(
        *make_env(toys.Drift).spaces.specs(), (), members=2, elites=1, learn_termination=True
    )
    model.net[0].weight.data.zero_()
    model.net[0].bias.data[:] = torch.tensor([1.0, 0.0, -4.0, -5.0, math.log(3)])
    model.max_log_variance.data.fill_(30), model.min_log_variance.data.fill_(-30)
    after = {"observation": [[5.0]], "reward": [[0.5]], "terminated": [[True]]}
    terms = DynamicsLoss(model)(
        TensorDict({"observation": [[2.0]], "action": [[0.0]], "next": after}, [1])
    )
    # The state changes by 3 where 1 was predicted, and the reward is 0.5 where 0 was.
    one_member = (2**2 * math.exp(4) - 4 + 0.5**2 * math.exp(5) - 5) / 2
    assert terms["loss_model"].item() == pytest.approx(2 * one_member, rel=1e-5)
    assert terms["loss_termination"].item() == pytest.approx(2 * -math.log(0.75))
    assert terms["loss_model_penalty"].item() == pytest.approx(0.01 * 2 * 60)


def push_right(batch):
    return batch.set("action", torch.ones(len(batch), 1))


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    """A buffer of the linear system, and a fitter with a model fitted to it."""
    torch.manual_seed(0)
    env, buffer = (
        make_env(toys.Drift, 0, num_envs=4),
        EpisodicBuffer(tmp_path_factory.mktemp("drift")),
    )
    buffer.extend(next(iter(Collector(env, frames_per_batch=1000))))
    model = ProbabilisticEnsemble(
        *env.spaces.specs(), (32, 32), members=4, elites=3, learn_termination=True
    )
    fitter = EnsembleFitter(model, lr=0.01, batch_size=64, max_updates=800, mode="traced")
    assert fitter.fit(buffer[:])["holdout_error"] < 0.02
    return buffer, fitter


def test_members_agree_on_the_data_and_disagree_away_from_it(drift):
    mean = drift[1].model(torch.tensor([[0.3], [30.0]]), torch.zeros(2, 1)).mean
    near, far = mean.std(0).norm(dim=-1)
    assert far > 20 * near


@pytest.mark.parametrize("termination", [toys.drift_has_ended, None])
def test_imagined_rollouts_stop_where_the_system_terminates(drift, termination):
    # Pushed right, x goes 0.3, 0.63, 0.993, 1.39 from 0; from 0.25 it goes 0.575, 0.93, 1.33.
    rows = imagine(drift[1].model, push_right, torch.full((200, 1), 0.25), 10, termination)
    assert rows["next", "terminated"].sum() == 200
    assert len(rows) / 200 == pytest.approx(3, abs=0.25)
    expected = 1.1 * rows["observation"] + 0.3
    assert (rows["next", "observation"] - expected).abs().mean() < 0.02


def test_every_elite_and_only_elites_imagine():
    model = ProbabilisticEnsemble(*make_env(toys.Drift).spaces.specs(), (), members=4, elites=2)
    model.net[0].weight.data.zero_()
    model.net[0].bias.data[:, 0] = torch.tensor([[member, 0, -20, -20] for member in range(4)])
    model.elites.copy_(torch.tensor([3, 1]))
    starts = 10 * torch.arange(101.0)[:, None]
    moves = (model.sample(starts, torch.zeros(101, 1))[0] - starts).round()
    assert moves.unique().tolist() == [1, 3] and abs((moves == 1).sum() - 50) <= 1


def test_batches_have_the_real_ratio_and_no_imagined_row_is_stored(drift):
    buffer, model = drift[0], drift[1].model
    fitter, before = EnsembleFitter(model, lr=1e-6, max_updates=1, mode="eager"), buffer[:]
    replay = ImaginedReplay(buffer, fitter, push_right, None, rollouts=300, real_ratio=0.25)
    imagined = replay.sample((5, 16))["action"][..., 0] == 1
    assert imagined.tolist() == [[False] * 4 + [True] * 12] * 5
    assert (buffer[:] == before).all()


def test_the_horizon_follows_its_schedule():
    config = small_config("mbpo", horizon=(1, 15), horizon_steps=(20_000, 100_000))
    assert [config.horizon_at(n) for n in (0, 20_000, 60_000, 100_000, 10**6)] == [1, 1, 8, 15, 15]


@pytest.mark.slow
@pytest.mark.parametrize("termination", ["auto", "tests.toys:drift_has_ended", "never"])
def test_a_run_never_ignores_termination_unasked(tmp_path, caplog, termination):
    caplog.set_level("INFO", "tdrl")
    settings = {"steps": 320, "warmup": 300, "updates_per_step": 0.2, "horizon": (30, 30)}
    small_run("mbpo", tmp_path, env="tests.toys:Drift", termination=termination, **settings)
    assert (metrics(tmp_path)[-1]["model/rollout_length"] == 30) == (termination == "never")
    assert ("will learn one" in caplog.text) == (termination == "auto")


@pytest.mark.parametrize(("growth", "refits"), [(0, [*range(40, 201, 20)]), (0.9, [40, 80, 160])])
def test_refits_follow_their_schedule(tmp_path, monkeypatch, growth, refits):
    def fit(fitter, data, held_out):
        fitted.append((len(data), fitter.patience))
        return {}

    fitted = []
    monkeypatch.setattr(EnsembleFitter, "fit", fit)
    settings = {"steps": 200, "warmup": 20, "refit_every": 20, "updates_per_step": 0.05}
    settings |= {"refit_growth": growth, "model_patience": 2, "overlap": False, "learner": "eager"}
    small_run("mbpo", tmp_path, env="tests.toys:Drift", steps_per_batch=5, num_envs=4, **settings)
    assert fitted == [(steps, 2) for steps in refits]
