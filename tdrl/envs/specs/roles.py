"""The entries that are not the policy's input: action masks, and what only critics may see."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tdrl.errors import EnvError, suggest
from tdrl.spaces import MASK, Feature, Spaces

NO_MASKS = "To learn without masks, give --no-action-masks."


def with_roles(
    spaces: Spaces,
    action_masks: bool = True,
    privileged: Sequence[str] = (),
    others: Iterable[Feature] = (),
) -> Spaces:
    """Return the spaces with an entry `action_mask` and the privileged entries set apart.

    Args:
        spaces: As read off the env.
        action_masks: Whether that entry forbids actions. If not, it stays a plain feature.
        privileged: Keys of the observation. A nested key is written with dots.
        others: Entries that the env has beside the features of `spaces`.
    """
    known = {feature.path for feature in spaces.features}
    offered = [*spaces.features, *(feature for feature in others if feature.path not in known)]
    names = {feature: key_of(feature, spaces) for feature in offered}

    def under(*keys: str) -> list[Feature]:
        return [f for f in offered if any(f"{names[f]}.".startswith(f"{key}.") for key in keys)]

    for key in privileged:
        if not under(key):
            choices = sorted({*names.values()} - {""})
            has = f"has {', '.join(choices):.200}" if choices else "is one array: make it a Dict"
            hint = suggest(key, choices)
            raise EnvError(f"--privileged names {key!r}, but the env's observation {has}.{hint}")
    masks = under(MASK) if action_masks and spaces.action.kind != "continuous" else []
    hidden = [feature for feature in under(*privileged) if feature not in masks]
    seen = tuple(feature for feature in spaces.features if feature not in (*masks, *hidden))
    flags = tuple(Feature(feature.path, feature.shape) for feature in masks)
    if hidden and not seen:
        raise EnvError("--privileged names all of the observation, so the policy would see none.")
    spaces = replace(
        spaces,
        features=seen or flags,  # if the mask is all there is, the policy also observes it
        privileged=tuple(replace(feature, image=False, axes=()) for feature in hidden),
        masks=flags,
        mask_source="observation" if masks else "",
    )
    for own in spaces.by_agent(flags) if flags else ():
        if (size := sum(feature.size for feature in own)) != spaces.action.mask_size:
            raise EnvError(
                f"The env's {MASK} has {size} elements, but there are {spaces.action.mask_size} "
                f"choices of action. {NO_MASKS}"
            )
    return spaces


def key_of(feature: Feature, spaces: Spaces) -> str:
    """Return the key by which `--privileged` names a feature."""
    return ".".join(map(str, feature.path[1:] if spaces.agents else feature.path))
