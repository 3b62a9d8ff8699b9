"""What stands in for the envs of an offline run that has only its data."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.overview import spaces_of_data, widest
from tdrl.config.run_config import RunConfig
from tdrl.errors import TdrlError, log
from tdrl.modules.saving.form import stored_spaces
from tdrl.spaces import Spaces

_NEEDS_ENV = "Only offline training from --buffer does without an env. Name one with --env."


class NoEnvs:
    """Has the attributes of `RunEnvs`, with the spaces of the data and nothing to play on."""

    evaluation_seed = vector_size = 0
    shared, plant = False, None

    def __init__(self, config: RunConfig) -> None:
        if not config.offline:
            raise TdrlError(_NEEDS_ENV)
        stored = stored_spaces(config.resume) if config.resume else None
        past = (config.env_options()[name] for name in ("history", "last_action"))
        self.spaces = stored or _spaces(config.buffers).with_history(*past)
        self.evaluation: Any = self  # a run only asks it for an example of a step
        log.warning("There is no env, so evaluation and video are off. --env turns them on.")

    def has_built(self, env: object) -> bool:
        return False

    def admit(self, env: object) -> None:
        """Do nothing, since no env can share a simulator with evaluation."""

    def when_free(self, evaluate: Callable[[], None]) -> None:
        evaluate()

    def training(self, config: RunConfig) -> NoReturn:
        raise TdrlError(_NEEDS_ENV)

    def fake_tensordict(self) -> TensorDictBase:
        """Return a step of zeros, with the entries that an env of these spaces would give."""
        spaces = self.spaces
        step, after = spaces.observation_spec().zero(), spaces.observation_spec().zero()
        after["reward"] = torch.zeros(*spaces.agent_shape, 1)
        after["terminated"] = torch.zeros(1, dtype=torch.bool)
        if spaces.costs:
            after["cost"] = torch.zeros(spaces.costs)
        return step.update({"action": spaces.action_spec().zero(), "next": after})


def _spaces(sources: Sequence[str]) -> Spaces:
    """Return the first source's spaces, widened to hold the actions of all."""
    each = []
    for data in map(EpisodicBuffer.open, sources):
        if (spaces := data.origin.spaces) is None:
            log.warning(f"{data.path} records no action bounds, so its actions' range is used.")
        each.append(spaces or spaces_of_data(data))
    return widest(each)
