"""The recurrent cells against torch's own, and the rows that a loss gets from sequences."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

import tdrl
from tdrl.modules import Encoder
from tdrl.modules.networks.encoder import _without_masked_rows
from tdrl.modules.networks.memory import Memory
from tdrl.objectives import Advantages
from tests.tracing.programs import program_of


def by_torch(memory, x, is_init, state):
    states = []
    for inputs, begins in zip(x.unbind(1), is_init.unbind(1), strict=True):
        parts = state.masked_fill(begins, 0).split(memory.width, -1)
        after = memory.cell(inputs, parts if len(parts) > 1 else parts[0])
        states.append(state := torch.cat(after, -1) if len(parts) > 1 else after)
    return torch.stack(states, 1)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_compiled_sequence_has_the_states_and_gradients_of_torchs_cells(kind):
    memory, x, is_init = Memory(kind, 3, 8), torch.randn(2, 4, 3), torch.rand(2, 4, 1) < 0.3
    state, weights = torch.randn(2, memory.state_size), torch.randn(2, 4, memory.state_size)

    def with_gradients(states):
        return [states, *torch.autograd.grad((states * weights).sum(), list(memory.parameters()))]

    program = program_of(lambda: with_gradients(memory.unroll(x, is_init, state)[1]))
    x.normal_()
    is_init.logical_not_()
    assert_close(program.run(), with_gradients(by_torch(memory, x, is_init, state)))
    assert not program.through_torch


def sequences(spaces, time):
    observations = torch.randn(2, time + 1, spaces.observation_size, requires_grad=True)
    entries = {"observation": observations[:, :-1], ("next", "observation"): observations[:, 1:]}
    entries |= {"is_init": torch.zeros(2, time, 1).bool(), "mask": torch.ones(2, time).bool()}
    return observations, TensorDict(entries, [2, time])


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_burn_in_warms_the_state_up_and_gets_no_gradient(kind):
    encoder = Encoder(tdrl.make_env("tests.toys:Reach").spaces, kind, 4)
    observations, batch = sequences(encoder.spaces, 5)
    rows = encoder.transitions(batch, burn_in=2)
    zero = torch.zeros(2, encoder.memory.state_size)
    outputs = by_torch(encoder.memory, observations, torch.zeros(2, 6, 1).bool(), zero)[..., :4]
    assert_close(rows["observation"][:, -4:], outputs[:, 2:5].flatten(0, 1))
    assert_close(rows["next", "observation"][:, -4:], outputs[:, 3:].flatten(0, 1))
    (gradient,) = torch.autograd.grad(rows["observation"].sum(), observations)
    assert gradient.any(-1).tolist() == [[False, False, True, True, True, False]] * 2


def test_replayed_sequences_need_nothing_from_torch_so_they_can_be_learned_in_the_background():
    encoder = Encoder(tdrl.make_env("tests.toys:Reach").spaces, "gru", 4)
    batch = sequences(encoder.spaces, 3)[1].detach()
    batch["steps_to_next_obs"] = torch.tensor([1, 2, 2]).expand(2, 3).unsqueeze(-1)

    def step():
        return [encoder.transitions(batch, burn_in=1)["next", "observation"]]

    program = program_of(step)
    assert_close(program.run(), step())
    assert not program.through_torch


def test_compiled_advantages_follow_the_memorys_weights():
    encoder = Encoder(tdrl.make_env("tests.toys:Reach").spaces, "lstm", 4)
    steps = sequences(encoder.spaces, 300)[1].detach().exclude("mask")
    steps["recurrent_state"], steps["next", "reward"] = (
        torch.randn(2, 300, 8),
        torch.randn(2, 300, 1),
    )
    steps["next", "done"] = steps["next", "terminated"] = torch.rand(2, 300, 1) < 0.1
    critic = torch.nn.Linear(encoder.size, 1)
    plain, compiled = (Advantages(critic, encoder=encoder) for _ in range(2))
    compiled.use_compiler()
    for _ in range(2):
        assert_close(compiled(steps.clone())["advantage"], plain(steps.clone())["advantage"])
        encoder.memory.cell.weight_hh.data = torch.randn(16, 4)
    assert compiled._compiled[encoder.memory].reason is None


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_valid_rows_take_the_places_of_masked_ones_in_turn(mask):
    rows = TensorDict(mask=torch.tensor(mask), row=torch.arange(len(mask)), batch_size=[len(mask)])
    valid = [row for row, counts in enumerate(mask) if counts] or [0]
    assert _without_masked_rows(rows)["row"].tolist() == (valid * len(mask))[: len(mask)]
