"""What a run's buffer records of the task that its data is from."""

from dataclasses import replace

from tdrl.algorithms.inheritance import is_env_of, task_to_play
from tdrl.buffers.storage.origin import DataOrigin
from tdrl.config.run_config import RunConfig
from tdrl.envs.building.registry import NO_ENV
from tdrl.errors import log, printable
from tdrl.spaces import Spaces


def origin_of_run(config: RunConfig, spaces: Spaces, data: DataOrigin | None = None) -> DataOrigin:
    """Return the origin of a run's buffer.

    Args:
        config: The run's settings, with its env filled in.
        spaces: Its observations and actions.
        data: The origin of the data that it starts from, which is all that an offline run has.
    """
    origin = DataOrigin(
        config.env_name,
        config.as_json()["env_kwargs"],
        config.max_episode_steps,
        config.action_repeat,
        config.reset_cost,
        controller=config.as_json()["controller"],
    )
    if data is not None and config.env_name == NO_ENV:
        origin = replace(data, mixed=())
    elif data is not None:
        task, rewards = task_to_play(config, data), data.rewards if config.offline else ()
        origin = replace(origin, rewards=rewards)
        # Only the user's own env can have the wrappers, and nothing tells whether it does.
        stands_in = task.wrappers and not is_env_of(config.env, task)
        if stands_in or (
            task is data.evaluation and not origin.differences(task).keys() - {"rewards"}
        ):
            origin = replace(data, mixed=(), action_repeat=origin.action_repeat)
        for name in rewards:
            log.warning(printable(f"The data's rewards are by {name}; evaluations use the env's."))
    return replace(origin, spaces=replace(spaces, past=())).accepting(config.accepted)
