"""A term of a loss either moves the weights, or is refused."""

import pytest
import torch

from tdrl import TdrlError
from tdrl.learners import TracedLearner
from tdrl.modules import Critic, DeterministicActor
from tdrl.objectives import TD3Loss
from tests.stock import SPECS, transitions


class Edited(TD3Loss):
    def __init__(self, edit):
        super().__init__(DeterministicActor(*SPECS, (4,)), Critic(*SPECS, (4,)))
        self.edit = edit

    def forward(self, batch):
        terms = super().forward(batch)
        self.edit(terms, (self.actor(batch["observation"]) - batch["action"]).square().mean())
        return terms


def learn(loss, mode="eager"):
    optimizer = torch.optim.Adam(loss.parameters())
    learner = TracedLearner(loss, optimizer, mode=mode, every={"loss_actor": 2})
    before = loss.actor.net[0].weight.clone()
    for _ in range(2):
        learner.update(transitions())
    assert learner.mode == mode
    return not loss.actor.net[0].weight.equal(before)


IDLE = {
    "call it `loss_actor`": lambda t, bc: t.rename_key_("loss_actor", "actor_loss"),
    "call it `loss_bc`": lambda t, bc: t.set("bc_loss", bc),
    "call it `loss_bc_penalty`": lambda t, bc: t.set("bc_penalty", bc),
    "call it `loss_aux`": lambda t, bc: t.set(("aux", "loss"), bc),
    "call it `loss_objective`": lambda t, bc: t.rename_key_("loss_actor", "objective"),
    "reaches the actor": lambda t, bc: t.set("loss_actor", t["loss_actor"].detach()),
    "No gradient of `loss_actor`": lambda t, bc: t.set("loss_actor", t["loss_qvalue"] / 2),
    "`loss_bc` has no gradient": lambda t, bc: t.set("loss_bc", bc.detach()),
}
HARMLESS = {
    "logged part": lambda t, bc: t.update({"bc_loss": bc, "loss_actor": t["loss_actor"] + bc}),
    "detached metric": lambda t, bc: t.set("bc_loss", bc.detach()),
    "metric": lambda t, bc: t.set("distance", bc),
    "turned off": lambda t, bc: t.set("loss_bc", torch.zeros(())),
}
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


@pytest.mark.parametrize("mode", ["eager", "traced"])
@pytest.mark.parametrize("message", IDLE)
def test_a_term_that_would_do_nothing_is_refused(message, mode):
    with pytest.raises(TdrlError, match=message):
        learn(Edited(IDLE[message]), mode)


@pytest.mark.parametrize("name", HARMLESS)
def test_outputs_that_are_only_logged_are_taken(name):
    assert learn(Edited(HARMLESS[name]), "traced")


def test_a_frozen_actor_is_no_mistake():
    loss = Edited(lambda terms, bc: None)
    loss.actor.requires_grad_(False)
    assert not learn(loss)
