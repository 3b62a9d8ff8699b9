"""Action chunks: an on-policy actor plans several actions at once, and plays them in turn."""

import torch
from torchrl.data import Bounded

from tdrl.modules import NormalActor


class ChunkActor(NormalActor):
    """Its state is the rest of the present chunk, and then how many actions that has left."""

    def __init__(self, observation_spec, action_spec, length=4, hidden=(64, 64)):
        box = action_spec.space
        chunk_spec = Bounded(box.low.repeat(length), box.high.repeat(length))
        super().__init__(observation_spec, chunk_spec, hidden)
        self.length, self.size = length, action_spec.shape[-1]
        self.state_size = length * self.size + 1

    def step(self, observation, proposal, state):
        chunk, left = state[..., :-1], state[..., -1:]
        chunk = torch.where(left == 0, proposal, chunk)
        left = torch.where(left == 0, self.length, left) - 1
        return chunk[..., : self.size], torch.cat([chunk.roll(-self.size, -1), left], -1)
