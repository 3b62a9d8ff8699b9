"""Settings that act only together with another one."""

from tdrl.config.origin import is_ours
from tdrl.config.presets import defaults_of, given_settings
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import flag
from tdrl.errors import log

_ACT_WITH = {
    "normalize": ("damp_spikes",),
    "pixels": ("pixel_size",),
    "recurrent": ("memory_size", "sequence_length", "burn_in"),
    "priority_alpha": ("priority_beta",),
    "buffer": ("accept",),
    "record": ("capacity",),
    "video": ("video_every", "video_episodes", "video_seconds", "video_format"),
}
_OF_WANDB = ("wandb_name", "wandb_tags")


def warn_of_idle_settings(given: RunConfig, resolved: RunConfig) -> None:
    """Name the settings that a new run was `given` and that have no effect, once it is `resolved`.

    A config class of the user's may give them any meaning, so it gets no warning.
    """
    if given.resume is not None or not is_ours(type(given).__module__):
        return
    defaults = defaults_of(type(given), given.preset)
    chosen = {name for name in given_settings(given) if getattr(given, name) != defaults[name]}
    idle = {flag(on): names for on, names in _ACT_WITH.items() if not getattr(resolved, on, True)}
    idle |= {} if "wandb" in resolved.logger else {"--logger wandb": _OF_WANDB}
    for missing, names in idle.items():
        for name in sorted(chosen.intersection(names)):
            log.warning(f"{flag(name)} has no effect without {missing}.")
