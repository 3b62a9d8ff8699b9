"""From the broker's chunks to checked batches, each once, acknowledged when they are durable."""

import queue
import time
from collections import Counter

import torch
from tensordict import TensorDictBase

from tdrl import codec
from tdrl.collectors.rabbitmq.chunks import Assembler, Parcel
from tdrl.collectors.rabbitmq.hub import Hub, Receipt
from tdrl.collectors.rabbitmq.ledger import Ledger
from tdrl.envs.engine.info import InfoTotals, are_totals
from tdrl.errors import MessageError, log

# What the broker holds for us between commits. It gives up on a delivery after 30 minutes.
_MAX_CHUNKS, _MAX_BYTES, _MAX_SECONDS = 1_000, 64 * 2**20, 60


class Intake:
    """Turns a hub's chunks into batches, and holds their receipts until the next commit.

    Args:
        example: Has the keys, dtypes and shape of a batch, [envs, steps].
        choices: If not 0, an action's choices are below this, or below each of these.
    """

    def __init__(self, example: TensorDictBase, choices: int | tuple[int, ...]) -> None:
        self.resets = 0
        """How often the envs were told to reset. Batches from before the last time are dropped."""
        self.ledger = Ledger()
        self.finished_info = InfoTotals()
        self.counts = Counter({"duplicates": 0, "malformed": 0})
        self._shape, self._layout, self._choices = example.shape, codec.layout_of(example), choices
        self._assembler = Assembler()
        self._start_afresh()

    @property
    def commit_is_due(self) -> bool:
        """Whether the broker has held so much for us, or so long, that it is time to commit."""
        overdue = bool(self._held) and time.monotonic() - self._since > _MAX_SECONDS
        return overdue or len(self._held) >= _MAX_CHUNKS or self._held_bytes >= _MAX_BYTES

    def acknowledge(self, hub: Hub) -> None:
        """Release the broker from all batches so far. Call this once they are durable."""
        hub.settle(self._held)
        self._start_afresh()

    def take(self, hub: Hub, version: int, timeout: float) -> TensorDictBase | None:
        """Return the batch that the next chunk completes, if it does and that is new and sound.

        Args:
            version: The number of weight updates so far, from which `policy_lag` is counted.
            timeout: Seconds to wait for a chunk.
        """
        try:
            chunk, receipt = hub.inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        hub.link.wake()
        receipts = [receipt]
        try:
            parcel = self._assembler.add(chunk, receipt)
            for abandoned in self._assembler.evict():
                self._set_aside(hub, abandoned.receipts, "its other chunks never came")
            if parcel is None:
                return None
            receipts = parcel.receipts
            batch = self._open(parcel, version)
        except MessageError as error:
            self._set_aside(hub, receipts, str(error))
            return None
        # A duplicate waits for the commit too: its first copy may not be durable yet.
        self._held += receipts
        self._held_bytes += sum(map(len, parcel.parts.values()))
        return batch

    def _open(self, parcel: Parcel, version: int) -> TensorDictBase | None:
        if self.ledger.has(parcel.sender, parcel.number):
            self.counts["duplicates"] += 1
            return None
        message = codec.decode(parcel.payload, self._layout)
        batch, collected_by = message.data, message.info.get("version")
        if batch.shape != self._shape or type(collected_by) is not int or collected_by < 0:
            raise MessageError("it has another batch size, or no policy version")
        resets = message.info.get("resets", 0)
        if type(resets) is not int:
            raise MessageError("its count of resets is not a whole number")
        if resets < self.resets:
            self.counts["before_reset"] += 1
            return None
        for key, value in batch.items(True, True):
            if value.is_floating_point() and not value.isfinite().all():
                raise MessageError(f"its {key} is not finite")
        if self._choices:
            action, counts = batch["action"], torch.tensor(self._choices)
            if action.is_floating_point():  # numbers come first
                action = action[..., -len(counts) :]
            if ((action < 0) | (action > counts - 1)).any():
                raise MessageError("its actions are outside the env's choices")
        if not are_totals(episodes := message.info.get("episodes", {}), batch.numel()):
            raise MessageError("its sums of the episodes' info are not valid")
        self.finished_info.merge(episodes)
        source = self.ledger.enter(parcel.sender, parcel.number, batch.numel())
        labels = {"source": source, "policy_lag": max(version - collected_by, 0)}
        return batch.set("collector", {k: torch.full(self._shape, v) for k, v in labels.items()})

    def _set_aside(self, hub: Hub, receipts: list[Receipt], reason: str) -> None:
        self.counts["malformed"] += 1
        if self.counts["malformed"] <= 5:
            log.warning(f"A message was set aside, because {reason}.")
        hub.settle(receipts, accepted=False)

    def _start_afresh(self) -> None:
        self._held: list[Receipt] = []
        self._held_bytes, self._since = 0, time.monotonic()
