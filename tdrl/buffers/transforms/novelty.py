"""A bonus for reaching observations that are rare in the buffer."""

import math

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from tdrl.buffers.storage.journal import REWARD
from tdrl.errors import TdrlError
from tdrl.functional.outliers import wild_entries

_RIDGE = 1e-4  # beside features of length 1
_MOST = 5.0  # times the mean novelty
_ONE_IN = 16  # sampled rows, of which one is remembered


class NoveltyBonus(Transform):
    """A replay buffer's transform that adds a bonus for novelty to sampled rewards.

    Novelty is the elliptical bonus f' C^-1 f (Henaff et al. 2022). Here f are random Fourier
    features of the standardised next observation, and C is their second moment over a `memory`
    of sampled rows. It is divided by its mean and clipped at 5. Then its mean over the batch is
    taken off, so that it does not pay for merely going on where an episode can end.

    Put it after a `RewardScale`, which gives `weight` the same meaning in every task.

    Args:
        size: The length of the observation vector.
        weight: The bonus lies between -1 and 5 times this. It is kept in a tensor of the same
            name, which a schedule can lower. At 0 the transform does no work.
        features: More of them tell finer differences apart, at a quadratic cost.
        memory: C is fitted to the first batch, and again whenever this many rows are new.
        key: Where a batch holds the observation, of shape [..., size].
    """

    weight: Tensor
    frequencies: Tensor
    phases: Tensor
    memory: Tensor
    remembered: Tensor
    mean: Tensor
    projection: Tensor
    whitening: Tensor

    def __init__(
        self,
        size: int,
        weight: float = 0.2,
        *,
        features: int = 128,
        memory: int = 4096,
        key: NestedKey = ("next", "observation"),
    ) -> None:
        super().__init__()
        if min(size, features, memory) < 1:
            raise TdrlError(
                "A novelty bonus needs an observation vector, features and a memory, but their "
                f"sizes are {size}, {features} and {memory}."
            )
        self.key = key
        self.register_buffer("weight", torch.tensor(float(weight)))
        self.register_buffer("frequencies", torch.randn(size, features) * 2 / math.sqrt(size))
        self.register_buffer("phases", torch.rand(features) * math.tau)
        self.register_buffer("memory", torch.zeros(memory, size))
        self.register_buffer("remembered", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("projection", torch.zeros(size, features))
        self.register_buffer("whitening", torch.zeros(features, features))

    @torch.no_grad()
    def fit(self, observations: Tensor) -> None:
        """Take these observations, [rows, size], as what is familiar."""
        wild = torch.from_numpy(wild_entries(observations.numpy(force=True)))
        if wild.any():
            observations = observations.where(
                ~wild.to(observations.device), observations.median(0)[0]
            )
        deviation, mean = torch.std_mean(observations, dim=0, correction=0)
        self.mean.copy_(mean)
        self.projection.copy_(self.frequencies / (deviation[:, None] + 1e-6))
        features = self._features(observations)
        moment = (features.T @ features).cpu().double() / len(features)
        identity = torch.eye(len(moment), dtype=torch.float64)
        root = torch.linalg.cholesky(moment + _RIDGE * len(moment) / 2 * identity)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).T
        mean_novelty = (whitening * (moment @ whitening)).sum()
        self.whitening.copy_((whitening / mean_novelty.sqrt()).float())

    def novelty(self, observations: Tensor) -> Tensor:
        """Map [..., size] to [...]: a number from 0 to 5, which is about 1 for familiar rows."""
        whitened = self._features(observations) @ self.whitening
        return whitened.square_().sum(-1).nan_to_num_(_MOST).clamp_(max=_MOST)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add the bonus to the rewards of a sampled batch of any shape."""
        if not self.weight:
            return tensordict
        reward, observations = tensordict.get(REWARD), tensordict.get(self.key, None)
        if observations is None or observations.numel() != reward.numel() * len(self.mean):
            raise TdrlError(
                f"The novelty bonus needs {len(self.mean)} numbers under {self.key!r} for each "
                "reward. Give it the key and the size of the observation vector."
            )
        rows = observations.reshape(-1, len(self.mean)).to(self.mean)
        self._remember(rows)
        novelty = self.novelty(rows)
        bonus = ((novelty - novelty.mean()) * self.weight).to(reward.device).view(reward.shape)
        return tensordict.set(REWARD, reward + bonus)

    def _features(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) @ self.projection).add_(self.phases).cos_()

    def _remember(self, rows: Tensor) -> None:
        """Keep some rows, and refit when their count has doubled or the memory is all new."""
        before, room = int(self.remembered), len(self.memory)
        kept = (rows[::_ONE_IN] if before else rows)[:room]
        after = before + len(kept)
        self.memory[torch.arange(before, after) % room] = kept
        self.remembered.fill_(after)
        doubled = after < room and after.bit_length() > before.bit_length()
        if doubled or after // room > before // room:
            self.fit(self.memory[:after])
