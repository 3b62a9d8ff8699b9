"""A policy as a pure function of tensors, for ONNX, `torch.export` and C."""

import io
import json
import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.config.record import config_near
from tdrl.errors import TdrlError, quiet, require_package
from tdrl.files import require_own, write_atomically
from tdrl.modules import Policy
from tdrl.modules.saving.graphs import GraphError
from tdrl.results import c_interface, c_network
from tdrl.secrecy import without_paths
from tdrl.spaces import MASK, Feature

# Version 2 added the env, the action repeat and the period.
_FORMAT = {"format": "tdrl export", "version": 2}


class PurePolicy(nn.Module):
    """A copy of a policy that keeps nothing between calls.

    It takes each array of the raw observation that is not privileged, then any action mask, then
    what it carries, each with a batch dimension.
    It gives each array of the env's own action, then what to carry on. `is_init` clears that.
    With a history it carries `last_action`, which the caller may replace by what was applied.

    If the policy corrects a controller, that one's action follows the observation, and the result
    is the sum. It is then called at every frame, and holds the correction by itself.

    Attributes:
        features: The parts of the observation and the masks, which are the first inputs.
        examples: An example of each input by its name, in the order of `forward`'s arguments.
        actions: The names of the action's arrays.
        outputs: Those of all results.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        try:
            saved = policy.saved_form()
        except GraphError as error:
            raise TdrlError(f"The policy's network cannot be exported. {error}") from error
        self.network = Policy.from_saved_form(saved, policy.spaces).module.cpu()
        self.spaces = spaces = policy.spaces
        self.features = tuple(dict.fromkeys((*spaces.features, *spaces.masks)))
        beside = spaces.masks if spaces.mask_source != "observation" else ()
        beside += spaces.features[-1:] if spaces.corrected else ()
        names = _input_names(self.features, beside)
        self.examples = dict(zip(names, map(_example, self.features), strict=True))
        size = policy.module.state_size
        carried = {"state": torch.zeros(2, size)} if size else {}
        stacks = spaces.observation_spec().zero([2])
        carried |= {f"{key}_stack": stacks[key] for key in spaces.stacked_keys}
        paths = [leaf.path for leaf in spaces.uncorrected.action.leaves] or [()]
        self.actions = _names([("action", *path) for path in paths])
        if spaces.corrected and (spaces.history or spaces.held > 1):
            carried["correction"] = torch.zeros(2, spaces.action.size)
            carried |= {"frame": torch.zeros(2, 1)} if spaces.held > 1 else {}
        elif spaces.history:
            zeros = zip(self.actions, self._to_env(spaces.action_spec().zero([2])), strict=True)
            carried |= {f"last_{name}": zero for name, zero in zeros}
        self.carried = list(carried)
        if carried:
            self.examples |= carried | {"is_init": torch.ones(2, dtype=torch.bool)}
        self.outputs = [*self.actions, *(f"next_{name}" for name in carried)]

    def forward(self, *inputs: Tensor) -> Any:
        """Return the action, [batch, ...], or a tuple of its arrays and what is carried."""
        spaces, given = self.spaces, dict(zip(self.examples, inputs, strict=True))
        raw, entries, after = dict(zip(self.features, inputs, strict=False)), {}, {}
        if box := spaces.corrected:
            low, high = torch.tensor(box.low), torch.tensor(box.high)
            raw[spaces.features[-1]] = raw[spaces.features[-1]].maximum(low).minimum(high)
        if spaces.observation_size:
            rows = [torch.cat([_flat(f, raw[f]) for f in own], -1) for own in spaces.vectors]
            size = spaces.unstacked.observation_size
            rows = [nn.functional.pad(row, (0, size - row.shape[-1])) for row in rows]
            entries["observation"] = torch.stack(rows, 1) if spaces.agents else rows[0]
        if spaces.masks:
            masks = spaces.by_agent(spaces.masks)
            rows = [torch.cat([_flat(f, raw[f]) for f in own], -1) for own in masks]
            entries[MASK] = (torch.stack(rows, 1) if spaces.agents else rows[0]) != 0
        for key, feature in spaces.images.items():
            image = raw[feature].permute(
                0, *(axis % raw[feature].ndim for axis in feature.image_axes)
            )
            entries[key] = image.reshape(-1, *feature.image_shape)
        before = {key: given[f"{key}_stack"] for key in spaces.stacked_keys}
        taken = given.get("correction")
        if spaces.history and not spaces.corrected:
            taken = spaces.action.from_arrays([given[f"last_{name}"] for name in self.actions])
        moved = spaces.stack(entries, before, taken)
        for key, first in spaces.stack(entries, {}).items():
            is_init = given["is_init"].view(-1, *[1] * (first.ndim - 1))
            entries[key] = first.float().where(is_init, moved[key].float())
            after[f"{key}_stack"] = entries[key].to(first.dtype)
        kept = None
        if "state" in given:
            kept = given["state"] * (1 - given["is_init"].float()[:, None])
        action, after["state"] = self.network.step(entries, kept)
        if spaces.corrected:
            after["correction"] = action
            after = self._held(given, after) if spaces.held > 1 else after
            action = raw[spaces.features[-1]] + after["correction"]
        actions = self._to_env(action)
        after |= {f"last_{name}": x.clone() for name, x in zip(self.actions, actions, strict=True)}
        outputs = *actions, *(after[name] for name in self.carried)
        return outputs if len(outputs) > 1 else outputs[0]

    def _held(self, given: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Tensor]:
        """Count the frames, and keep all else as it was until the next decision is due."""
        frame = given["frame"] * (1 - given["is_init"].float()[:, None])
        held = {"frame": (frame + 1) * (frame + 1 < self.spaces.held).float()}
        for name in (name for name in self.carried if name != "frame"):
            is_due = (frame < 0.5).view(-1, *[1] * (given[name].ndim - 1))
            held[name] = (
                after[name].float().where(is_due, given[name].float()).to(given[name].dtype)
            )
        return held

    def _to_env(self, action: Tensor) -> list[Tensor]:
        space = self.spaces.uncorrected.action
        if space.leaves:
            return space.split(action)
        dtype = getattr(torch, space.dtype)
        if space.discrete:
            return [action + space.start]
        if space.parts:
            action = (action + torch.tensor(space.starts)).to(dtype)
        else:
            low, high = (torch.tensor(bound, dtype=dtype) for bound in (space.low, space.high))
            action = action.to(dtype).maximum(low).minimum(high)
        return [action.reshape(-1, *self.spaces.agent_shape, *space.shape)]


class _Narrowed(nn.Module):
    """A `PurePolicy` whose results are a tuple, in the types that they have in C."""

    def __init__(self, pure: PurePolicy) -> None:
        super().__init__()
        self.policy = pure

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.policy(*inputs)
        return tuple(map(c_interface.narrow, results if type(results) is tuple else [results]))


def export_policy(
    policy: Policy,
    path: str | os.PathLike[str],
    *,
    action_repeat: int | None = None,
    period: float | None = None,
) -> dict[str, Any]:
    """Write a policy for use without tdrl. Only an earlier export is overwritten.

    Args:
        path: It ends in `.onnx`, in `.pt2` for `torch.export`, or in `.c` for C with a `.h` beside.
        action_repeat: The one to record, in place of that of the policy's run.
        period: Likewise, the seconds from one of the env's steps to the next.

    Returns:
        What the file records: `action_repeat` and `period`, which are None if unknown, the names,
        types and shapes of the `inputs`, and the names of the `outputs`. For C, the `functions`,
        `weight_bytes` and `stack_bytes` stand in place of those two.
    """
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in _WRITERS:
        raise TdrlError(f"{path} must end in .onnx, in .c, or in .pt2 for torch.export.")
    purpose, packages, write = _WRITERS[suffix]
    for package in packages:
        require_package(package, purpose, f"'tdrl[{suffix[1:]}]'")  # the extra has that name
    record = _FORMAT | _run_settings(policy, action_repeat, period)
    paths = [path, path.with_suffix(".h")] if suffix == ".c" else [path]
    for each in paths:
        require_own(each, json.dumps(_FORMAT["format"]), "export")
    with quiet():
        interface, *contents = write(PurePolicy(policy).eval(), record, path)
    for each, content in zip(paths, contents, strict=True):
        write_atomically(each.resolve(), content)
    return interface


def _run_settings(policy: Policy, repeat: int | None, period: float | None) -> dict[str, Any]:
    config = config_near(policy.file) if policy.file else {}
    if policy.spaces.corrected:  # it holds its correction by itself
        config["action_repeat"] = 1
    repeat = config.get("action_repeat") if repeat is None else repeat
    period = config.get("period") if period is None else period
    if repeat is not None and not (isinstance(repeat, Integral) and int(repeat) >= 1):
        raise TdrlError(f"action_repeat must be a whole number from 1 on, not {repeat!r:.60}.")
    if period is not None and not (isinstance(period, Real) and 0 < float(period) < math.inf):
        raise TdrlError(f"period must be a number of seconds above 0, not {period!r:.60}.")
    timing = {"action_repeat": repeat and int(repeat), "period": period and float(period)}
    return {"env": without_paths(config.get("env")), **timing}


def _with_batch(pure: PurePolicy, record: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The program for batches of any size, its dynamic shapes, and its interface."""
    examples, batch = tuple(pure.examples.values()), torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in examples),)
    inputs = {
        name: f"{x.numpy().dtype}[{', '.join(map(str, ['batch', *x.shape[1:]]))}]"
        for name, x in pure.examples.items()
    }
    interface = {**record, "inputs": inputs, "outputs": pure.outputs}
    return torch.export.export(pure, examples, dynamic_shapes=shapes), shapes, interface


def _to_onnx(pure: PurePolicy, program: Any, shapes: Any = None) -> Any:
    names: dict[str, Any] = {"input_names": list(pure.examples), "output_names": pure.outputs}
    converted: Any = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)
    for node in converted.model.graph:  # stack traces, with this machine's paths
        node.metadata_props.clear()
    return converted


def _as_torch(pure: PurePolicy, record: dict[str, Any], _: Path) -> tuple[Any, ...]:
    program, _shapes, interface = _with_batch(pure, record)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:  # they hold this machine's paths
            node.meta.pop("stack_trace", None)
    program.example_inputs = None  # they would be stored as a pickle
    extra = {"tdrl.json": json.dumps(interface)}
    torch.export.save(program, file := io.BytesIO(), extra_files=extra)
    return interface, file.getvalue()


def _as_onnx(pure: PurePolicy, record: dict[str, Any], _: Path) -> tuple[Any, ...]:
    program, shapes, interface = _with_batch(pure, record)
    converted = _to_onnx(pure, program, shapes)
    converted.model.metadata_props["tdrl"] = json.dumps(interface)
    return interface, converted.model_proto.SerializeToString()


def _as_c(pure: PurePolicy, record: dict[str, Any], path: Path) -> tuple[Any, ...]:
    c_interface.check_name(path)
    spaces, examples = pure.spaces, {name: x[:1] for name, x in pure.examples.items()}
    examples |= {name: c_interface.narrow(examples[name]) for name in pure.carried}
    inputs = []
    for name, feature in zip(examples, pure.features, strict=False):
        example = c_interface.narrow(examples[name])
        is_flag = feature not in spaces.features and not feature.categories
        examples[name] = example.byte() if is_flag else example
        inputs.append(c_interface.describe_input(name, examples[name], feature, spaces))
    narrowed = _Narrowed(pure)
    results = dict(zip(pure.actions, narrowed(*examples.values()), strict=False))
    actions = c_interface.describe_actions(results, spaces.uncorrected.action, spaces.agents)
    carried = [c_interface.describe_carried(name, examples[name]) for name in pure.carried]
    program = torch.export.export(narrowed.eval(), tuple(examples.values()))
    network = c_network.generate(_to_onnx(pure, program).model)
    files = c_interface.CInterface(path.stem, network, spaces, (inputs, actions, carried), record)
    sizes = {"weight_bytes": network.weight_bytes, "stack_bytes": files.stack_bytes}
    interface = {**record, "functions": files.declarations, **sizes}
    return interface, files.source().encode(), files.header().encode()


_WRITERS = {
    ".onnx": ("Exporting to ONNX", ("onnx", "onnxscript"), _as_onnx),
    ".pt2": ("Exporting", (), _as_torch),
    ".c": ("Exporting to C", ("onnx", "onnxscript", "emx_onnx_cgen"), _as_c),
}
"""By suffix: the job, the packages that it needs, and what gives the interface and the files."""


def _input_names(features: tuple[Feature, ...], beside: tuple[Feature, ...]) -> list[str]:
    return _names([f.path if f in beside else ("observation", *f.path) for f in features])


def _names(paths: list[tuple[str | int, ...]]) -> list[str]:
    names = [re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII) for path in paths]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def _example(feature: Feature) -> Tensor:
    dtype = torch.uint8 if feature.image else torch.long if feature.categories else torch.float32
    return torch.zeros(2, *feature.shape, dtype=dtype)


def _flat(feature: Feature, value: Tensor) -> Tensor:
    value = value.reshape(-1, len(feature.categories) or feature.size)
    if not feature.categories:
        return value
    parts = zip(value.split(1, -1), feature.starts, feature.categories, strict=True)
    return torch.cat([(part - start == torch.arange(n)).float() for part, start, n in parts], -1)
