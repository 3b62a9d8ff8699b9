"""The interfaces between the parts of a training loop."""

from collections.abc import Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    """States are nested dicts and lists of tensors and JSON values."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...
