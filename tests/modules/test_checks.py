"""A user's network acts as it is trained and saved, or is refused."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as stock
from torchrl.collectors import Collector

import tdrl
from tdrl import TdrlError
from tdrl.modules import (
    Blueprint,
    DeterministicActor,
    Explorer,
    GaussianActor,
    Networks,
    NormalActor,
    Policy,
    QNetwork,
    as_policy,
)
from tests.helpers import small_config
from tests.masked_envs import Doors, DoorTeam
from tests.modules.test_stock_policies import BOX


class Queued(DeterministicActor):
    queue = ()

    def best_action(self, observation):
        self.queue = self.queue or [super().best_action(observation)] * 8
        action, *self.queue = self.queue
        return action


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Halved(DeterministicActor):
    def forward(self, observation):
        return super().forward(observation) / 2


class Corrected(GaussianActor):
    def __init__(self, *specs):
        super().__init__(*specs)
        self.correction = nn.Parameter(torch.zeros(2))

    def forward(self, observation):
        action, log_prob = super().forward(observation)
        return action + self.correction, log_prob


class Unused(NormalActor):
    def forward(self, observation):
        return self.net(observation) / 2


def around(**own):
    plan = Blueprint(BOX, Networks(**own))
    return Policy(BOX, plan.actor(DeterministicActor), False, plan.encoder)


def in_mid_chunk():
    (actor := Queued(*BOX.specs())).best_action(torch.zeros(4, 3)).detach_()
    return actor


def stock_chunks():
    net = nn.Sequential(nn.Linear(3, 6), nn.Unflatten(-1, (3, 2)))
    return stock.MultiStepActorWrapper(
        TensorDictModule(net, ["observation"], ["action"]), n_steps=3
    )


REFUSED = {
    "stock queue": (stock_chunks, "queue of actions"),
    "filled queue": (in_mid_chunk, "queue of actions"),
    "queue": (lambda: Queued(*BOX.specs()), "`state_size` and `step`"),
    "plain network": (lambda: around(actor=Counting(3, 2)), "earlier calls"),
    "encoder": (lambda: around(encoder=Counting(3, 2)), "earlier calls"),
    "stock policy": (lambda: Counting(3, 2), "earlier calls"),
    "rows": (lambda: around(actor=nn.Sequential(nn.Linear(3, 2), nn.Softmax(0))), "other envs"),
    "deterministic": (lambda: Halved(*BOX.specs()), "Override `best_unit_action`"),
    "gaussian": (lambda: Corrected(*BOX.specs()), "Override `mean_and_log_std`"),
    "on-policy": (lambda: Unused(*BOX.specs()), "Override `distribution`"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_policy_that_would_act_otherwise_than_it_is_trained_or_saved_is_refused(name):
    make, message = REFUSED[name]
    with pytest.raises(TdrlError, match=message):
        as_policy(make(), BOX)


def test_a_run_refuses_a_queue_before_its_first_step(tmp_path):
    actor = Queued(*tdrl.make_env("Pendulum-v1").spaces.specs())
    with pytest.raises(TdrlError, match="queue of actions"):
        tdrl.train(small_config("td3", env="Pendulum-v1", run_dir=tmp_path / "run"), actor=actor)
    assert not (tmp_path / "run").exists()


def test_a_critic_that_mixes_rows_is_refused():
    with pytest.raises(TdrlError, match="other rows"):
        Blueprint(BOX).own_critic([nn.Sequential(nn.Linear(5, 1), nn.Softmax(0))], 1)


def test_the_methods_to_override_reach_both_the_loss_and_the_policy():
    class Fixed(DeterministicActor):
        def best_unit_action(self, observation):
            return torch.zeros_like(observation[..., :2])

    class Narrow(GaussianActor):
        def mean_and_log_std(self, observation):
            return torch.zeros_like(observation[..., :2]), observation.new_full((2,), -20)

    class Centred(NormalActor):
        def distribution(self, observation):
            normal = torch.distributions.Normal(torch.zeros_like(observation[..., :2]), 1e-8)
            return torch.distributions.Independent(normal, 1)

    actors, x = [kind(*BOX.specs()) for kind in (Fixed, Narrow, Centred)], torch.randn(4, 3)
    for actor in actors:
        np.testing.assert_allclose(as_policy(actor, BOX).act(x), [[1, 0.25]] * 4)
    for trained in (actors[0](x), actors[1](x)[0], actors[2].sample(x)[0]):
        assert_close(trained, torch.zeros(4, 2))


@pytest.mark.parametrize("fault", ["values", "exploration", "only reads it", None])
def test_a_stock_policy_obeys_masks_or_is_refused(fault):
    env = tdrl.make_env(Doors, 0)
    spec, net = env.action_spec, nn.Linear(env.spaces.observation_size, env.spaces.action.size)
    keys = [None if fault == part else "action_mask" for part in ("values", "exploration")]
    policy = TensorDictSequential(
        stock.QValueActor(net, spec=spec, action_mask_key=keys[0]),
        stock.EGreedyModule(spec, action_mask_key=keys[1]),
    )
    if fault == "only reads it":
        reads = ["observation", "action_mask"]
        policy = TensorDictModule(lambda x, mask: net(x).argmax(-1), reads, ["action"])
    if fault:
        with pytest.raises(TdrlError, match="forbidden actions"):
            as_policy(policy, env.spaces)
        return
    as_policy(policy, env.spaces)
    options = {"frames_per_batch": 40, "total_frames": 80, "init_random_frames": 40}
    for batch in Collector(env, policy, **options):
        assert batch["action_mask"].gather(-1, batch["action"][:, None]).all()


def test_an_exploration_that_takes_a_forbidden_action_is_stopped():
    class First(nn.Module):
        def forward(self, actor, observation, *_):
            return torch.zeros(len(observation), dtype=torch.long)

    spaces = tdrl.make_env(Doors).spaces
    explorer = Explorer(Policy(spaces, QNetwork(*spaces.specs())), First())
    step = TensorDict(spaces.observation_spec().zero([1]), [1])
    step["action_mask"][:, 1] = True
    with pytest.raises(TdrlError, match="mask forbids"):
        explorer(step)


def test_each_acting_agent_needs_its_mask():
    spaces = tdrl.make_env(team := lambda: DoorTeam(source="info")).spaces
    plan, (observation, infos) = Blueprint(spaces), team().reset(seed=0)
    policy = Policy(spaces, plan.actor(QNetwork), False, plan.encoder)
    masks = {agent: info["action_mask"] for agent, info in infos.items()}
    for agent, action in policy.act(observation, masks).items():
        assert masks[agent][action - spaces.action.start]
    masks.popitem()
    with pytest.raises(TdrlError, match="each acting agent"):
        policy.act(observation, masks)
