"""A config builds its parts as a run does, and the builders need no config."""

import pytest
import torch
from torchrl.objectives import HardUpdate, SoftUpdate

import tdrl
from tdrl import builders
from tdrl.algorithms import ALGORITHMS, D4PGConfig, SACConfig
from tdrl.modules import Blueprint, Explorer, GaussianActor, Policy, PolicySampling
from tdrl.objectives import CategoricalValues, SACLoss
from tdrl.training import Run

CASES = {name: {} for name, kind in ALGORITHMS.items() if not kind.offline}
CASES |= {name: {"env": "tests.toys:CostlyReach"} for name in CASES if name.endswith("-lag")}
CASES |= {"d4pg": {"distribution": "categorical"}}
for name in ("sac", "td3", "tqc", "redq", "sac-lag"):
    CASES[name] |= {"warmup": 0}  # or a run measures what a config alone cannot know


def described(agent):
    loss, constraint = agent.learner.loss, agent.constraint
    numbers = {k: v for m in loss.modules() for k, v in vars(m).items() if type(v) in (int, float)}
    limits = constraint and repr({k: v for k, v in vars(constraint).items() if k != "_scale"})
    tensors = [*torch.nn.Module.parameters(loss), *loss.buffers()]
    return [type(m) for m in loss.modules()], numbers, [t.tolist() for t in tensors], limits


@pytest.mark.parametrize("name", CASES)
def test_a_config_builds_what_a_run_builds_from_it(name, tmp_path):
    config = ALGORITHMS[name](hidden=(8,), eval_episodes=1, run_dir=tmp_path, **CASES[name])
    with Run(config) as run:
        torch.manual_seed(0)
        expected = described(run.config.make_agent(run.config.blueprint(run.spaces)))
    torch.manual_seed(0)
    assert described(config.build(run.spaces)) == expected


def test_unset_values_are_the_presets_or_are_refused():
    spaces = tdrl.make_env("Pendulum-v1").spaces
    d4pg = D4PGConfig(hidden=(8,), distribution="categorical").build(spaces).learner.loss
    assert isinstance(d4pg.values, CategoricalValues) and d4pg.values.support[-1] == 300
    sac = SACConfig(hidden=(8,))
    assert sac.build(spaces).learner.loss.log_alpha.exp().item() == pytest.approx(
        sac.resolved(spaces).temperature
    )
    assert sac.resolved(spaces).temperature < 1
    with pytest.raises(tdrl.TdrlError, match="is auto"):
        sac.make_agent(Blueprint(spaces))


def test_an_agent_from_plain_arguments_learns():
    env = tdrl.make_env("Pendulum-v1", seed=0)
    plan = Blueprint(env.spaces)
    actor = plan.actor(GaussianActor, (8,))
    loss = SACLoss(actor, plan.critic((8,)), discount=0.5)
    assert type(builders.make_target_updater(loss, 0.1, hard_update_every=3)) is HardUpdate
    updater = builders.make_target_updater(loss, 0.1)
    assert type(updater) is SoftUpdate
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    learner = tdrl.TracedLearner(loss, optimizer, updater, mode="eager")
    agent = tdrl.Agent(Explorer(Policy(env.spaces, actor), PolicySampling()), learner)
    batch = env.rollout(32, agent.explorer)
    errors = [agent.learner.update(batch.clone())["loss_qvalue"] for _ in range(60)]
    assert errors[-1] < errors[0] / 4
