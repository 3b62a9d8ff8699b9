"""What a run keeps when an exception ends it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tdrl.errors import BrokerError, DivergedError, EnvError
from tdrl.training.checkpoint import Clock

if TYPE_CHECKING:
    from tdrl.training.run import Run


def save_after(
    error: BaseException, run: "Run[Any]", clock: Clock, save: Callable[[], None]
) -> None:
    """Save the run if its parts are still sound, or if a plant's steps would be lost.

    Raises:
        TdrlError: In place of a failure of the env, the broker or the loss, with how to go on.
    """
    is_known = isinstance(error, EnvError | BrokerError | DivergedError)
    clock.step = (reached := run.source.rescue()) or clock.step
    has_new_steps = reached not in (None, clock.saved_at)
    if (is_known or has_new_steps) and not isinstance(error, DivergedError):
        try:
            save()
        except DivergedError as cause:  # weights that are not finite upset the env
            error, is_known = cause, True
    if not is_known:
        return
    what, advice = "stopped", f", for --resume {run.path}"
    if isinstance(error, DivergedError):  # resuming would repeat it
        what = "diverged"
        advice = f". To go on with other settings, such as a lower --lr: --init {run.path}"
        if has_new_steps and run.buffer is not None:
            run.buffer.commit()
            advice += f" --buffer {run.path}"
    raise type(error)(
        f"The run {what} at step {run.step:,}. {error}\nIts checkpoint of step "
        f"{clock.saved_at:,} is kept{advice}"
    ) from error
