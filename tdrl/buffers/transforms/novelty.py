"""A bonus for reaching observations that are rare in the buffer."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from tdrl.buffers.storage.journal import REWARD
from tdrl.errors import TdrlError
from tdrl.functional.outliers import wild_entries
from tdrl.internals.layers import buffer_versions
from tdrl.tracing.function import CompiledFunction
from tdrl.tracing.precision import Precision

_RIDGE = 1e-4  # beside features of length 1
_MOST = 5.0  # times the mean novelty
_ONE_IN = 16  # sampled rows, of which one is remembered
_ROWS_PER_CALL = 256  # whose features stay in the processor's cache
_SLOTS = 1 << 16  # about the rows that are sampled between two fits
_FORMULA = "mean", "projection", "phases", "whitening"  # the tensors that `novelty` reads
_ON_THE_DEVICE = "frequencies", "memory", *_FORMULA


class NoveltyBonus(Transform):
    """A replay buffer's transform that adds a bonus for novelty to sampled rewards.

    Novelty is the elliptical bonus f' C^-1 f (Henaff et al. 2022). Here f are random Fourier
    features of the standardised next observation, and C is their second moment over a `memory`
    of sampled rows. It is divided by its mean and clipped at 5. Then its mean over the batch is
    taken off, so that it does not pay for merely going on where an episode can end.

    Put it after a `RewardScale`, which gives `weight` the same meaning in every task. It works
    on the device of the samples.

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
        self._compiled: _CompiledNovelty | None = None

    def use_compiler(self, precision: Precision | None = None) -> None:
        """Work through compiled code on the CPU, and once for each stored row between two fits.

        Args:
            precision: As for a `TracedLearner`.
        """
        if type(self) is NoveltyBonus:  # a subclass's values may change at any time
            self._compiled = _CompiledNovelty(precision)

    @torch.no_grad()
    def fit(self, observations: Tensor) -> None:
        """Take these observations, [rows, size], as what is familiar."""
        wild = torch.from_numpy(wild_entries(observations.numpy(force=True)))
        if wild.any():
            observations = observations.where(
                ~wild.to(observations.device), observations.median(0)[0]
            )
        mean = observations.double().mean(0)
        deviation = (observations - mean).square_().mean(0).sqrt().float()  # quicker than `std`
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
        features, half = self._features(observations), len(self.whitening) // 2
        first = features[..., :half] @ self.whitening[:half, :half]  # the matrix is triangular
        second = features @ self.whitening[:, half:]
        novelty = first.square_().sum(-1) + second.square_().sum(-1)
        return novelty.where(novelty < _MOST, _MOST)  # NaN too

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
        for name in _ON_THE_DEVICE if self.mean.is_cpu and not observations.is_cpu else ():
            setattr(self, name, getattr(self, name).to(observations.device))
        rows = observations.reshape(-1, len(self.mean)).to(self.mean)
        self._remember(rows)
        if self._compiled is not None and rows.is_cpu:
            novelty = self._compiled.novelty(self, rows, tensordict.get("index", None))
        else:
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
        self.memory[torch.arange(before, after, device=rows.device) % room] = kept
        self.remembered.fill_(after)
        doubled = after < room and after.bit_length() > before.bit_length()
        if doubled or after // room > before // room:
            self.fit(self.memory[:after])


class _CompiledNovelty:
    """Compiles a bonus's `novelty`, and keeps its values, since most rows are sampled again."""

    def __init__(self, precision: Precision | None) -> None:
        self.precision = precision
        self._known = np.zeros(_SLOTS, np.uint64)  # the fingerprint of each slot's row, or 0
        self._versions: list[int] = []
        self._values = np.zeros(_SLOTS, np.float32)
        self._latest = np.zeros(_SLOTS, np.int32)  # a row of the batch, for its repeats
        self._function: CompiledFunction | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.precision,)  # a copy compiles for its own tensors

    def novelty(self, bonus: NoveltyBonus, rows: Tensor, index: Tensor | None) -> Tensor:
        """Map [rows, size] to [rows]. Their `index` in a buffer, if any, chooses their slots."""
        if self._function is None:
            example = rows[torch.arange(_ROWS_PER_CALL) % len(rows)]
            self._function = CompiledFunction(
                lambda some: [bonus.novelty(some)], example, precision=self.precision
            )
        versions = buffer_versions(bonus, _FORMULA)
        if self._function.refresh() or versions != self._versions:
            self._known.fill(0)
            self._versions = versions
        if self._function.reason is not None:
            return bonus.novelty(rows)
        array = rows.numpy()
        if index is None or index.numel() != len(rows) or index.is_floating_point():
            return torch.from_numpy(self._computed(array, np.arange(len(rows))))
        prints = _fingerprints(array)  # a slot serves many rows, and a goal may be relabelled
        slots = index.numpy(force=True).reshape(-1) & (_SLOTS - 1)
        values, new = self._values.take(slots), np.flatnonzero(self._known.take(slots) != prints)
        if len(new):
            slots = slots[new]
            self._latest[slots] = new  # where several want a slot, the last gets it
            twins = self._latest[slots]
            twins = np.where(prints[twins] == prints[new], twins, new)
            values[new[twins == new]] = self._computed(array, new[twins == new])
            self._values[slots] = values[new] = values[twins]
            self._known[slots] = prints[new]
        return torch.from_numpy(values)

    def _computed(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        assert self._function is not None
        calls = math.ceil(len(chosen) / _ROWS_PER_CALL)
        pieces = rows.take(np.resize(chosen, (calls, _ROWS_PER_CALL)), axis=0)
        values = np.empty(pieces.shape[:2], np.float32)
        for call, piece in enumerate(pieces):
            (values[call],) = self._function.on_arrays([piece])
        return values.reshape(-1)[: len(chosen)]


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """Hash each row's bits to an odd number. In a sum of floats, a large one hides others."""
    words = np.ascontiguousarray(rows).view(np.uint32)
    prints: np.ndarray = np.einsum("ij,j", words, _multipliers(words.shape[1]))
    return prints | np.uint64(1)


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64)
