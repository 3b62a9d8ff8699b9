"""Several learners under `torchrun`, who keep the same weights by averaging their gradients."""

import ipaddress
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import ClassVar

import torch
from torch import Tensor
from torch import distributed as dist

from tdrl import system
from tdrl.errors import RankError, TdrlError


class Team:
    """The processes that learn together, of which this one has number `rank` out of `size`.

    Outside `torchrun` it is a team of one, and every method gives back what it is given.
    """

    current: ClassVar["Team"]
    """The team that learners made from now on belong to."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.rehearsing = False

    @classmethod
    @contextmanager
    def joined(cls, device: str = "cpu") -> Iterator["Team"]:
        """Join the team that torchrun's variables describe, and make it current inside."""
        size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
        if size == cls.current.size:  # alone, or joined already
            yield cls.current
            return
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise TdrlError("Several learners need an address: give torchrun --master-addr.")
        with suppress(ValueError):  # gloo would look the host's name up to choose an interface
            address = os.environ["MASTER_ADDR"].replace("localhost", "127.0.0.1")
            if ipaddress.ip_address(address).is_loopback and (name := system.current().loopback):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        if device == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
        dist.init_process_group(backend, timeout=timedelta(minutes=30))
        alone, cls.current = cls.current, cls(dist.get_rank(), size)
        try:
            yield cls.current
        finally:
            cls.current = alone
            dist.destroy_process_group()

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Nothing is averaged inside, so a rank may try an update out without the others."""
        self.rehearsing = True
        try:
            yield
        finally:
            self.rehearsing = False

    def mean(self, tensor: Tensor) -> Tensor:
        """Return the mean of `tensor` over the ranks, which must all call this."""
        return tensor if self.size == 1 else _mean_over_ranks(tensor.detach())

    def mean_gradients(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return each gradient's mean over the ranks, by one exchange. None stays None."""
        if self.size == 1:
            return list(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        flat = self.mean(torch.cat([gradient.flatten() for gradient in present]))
        parts = iter(flat.split([gradient.numel() for gradient in present]))
        return [None if g is None else next(parts).view_as(g) for g in gradients]

    def gather(self, payload: bytes) -> list[bytes]:
        """Return every rank's `payload`, in the order of the ranks."""
        # torch's own exchange of objects would unpickle them.
        if self.size == 1:
            return [payload]
        lengths = [torch.zeros((), dtype=torch.long) for _ in range(self.size)]
        _exchange(dist.all_gather, lengths, torch.tensor(len(payload)))
        padded = bytearray(payload.ljust(int(max(lengths)) + 1))
        own = torch.frombuffer(padded, dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        _exchange(dist.all_gather, parts, own)
        return [
            part[:length].numpy().tobytes() for part, length in zip(parts, lengths, strict=True)
        ]


Team.current = Team()


def _exchange(collective: Callable[..., object], *tensors: object) -> None:
    try:
        collective(*tensors)
    except RuntimeError as error:
        raise RankError(
            f"Rank {Team.current.rank} has lost another rank, which was killed, has failed or "
            f"cannot be reached ({str(error).rpartition('] ')[2].partition('. ')[0]:.120}). To go "
            "on from the last checkpoint, start all ranks again with --resume."
        ) from None


@torch.library.custom_op("tdrl::mean_over_ranks", mutates_args=())
def _mean_over_ranks(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    if Team.current.rehearsing:
        return total
    _exchange(dist.all_reduce, total)
    return total / Team.current.size


_mean_over_ranks.register_fake(lambda tensor: torch.empty_like(tensor))
