"""The source of an offline run."""

from collections.abc import Iterator

from tensordict import TensorDict, TensorDictBase


class NoCollection:
    """Yields batches of shape [steps_per_batch] with no entries, which only advance the loop."""

    def __init__(self, steps_per_batch: int) -> None:
        self.steps_per_batch = steps_per_batch

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield TensorDict(batch_size=[self.steps_per_batch])
