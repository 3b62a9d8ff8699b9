"""Convolutions stay with torch's oneDNN, and get their images as it wants them: channels last.

The rewrites copy each image into that layout and back, so the recorded code sees torch's usual
one. `arrange` then lays the temporaries between the convolutions out alike, and the copies go.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdrl.internals.compiler import COPIES, suggest_memory_format
from tdrl.tracing.precision import uses_bfloat16
from tdrl.tracing.statements import lower
from tdrl.tracing.tape import Buffer, Call, View, aten, leaves, replacing

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_TAKE_ANY_LAYOUT = (
    *(_FORWARD, _BACKWARD, aten.avg_pool2d.default, aten.avg_pool2d_backward.default),
    *(aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default),
)
_IMAGES = ("input", "grad_output")
_FEW_CHANNELS = 16  # a loop over fewer would not fill a vector
_RESULT_BYTES = 2 << 20  # the allocator reuses this much, while it maps large blocks afresh


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Rewrite a convolution. Its bias is added in the loop that follows, in float32."""
    if not _is_rewritten(x, weight) or (bias is None and _are_ready(x, weight)):
        return NotImplemented
    y = _FORWARD(_ready(x), _ready(weight), None, *options).float()
    y = y if bias is None else y + bias[:, None, None]
    is_last = torch.channels_last in map(suggest_memory_format, (x, weight))
    return y if is_last else y.clone(memory_format=torch.contiguous_format)


def convolve_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    """Rewrite a convolution's gradients as one operation each."""
    *options, (to_x, to_weight, to_bias) = rest
    is_single = to_x != to_weight and not to_bias
    if not _is_rewritten(x, weight) or (is_single and _are_ready(gradient, x, weight)):
        return NotImplemented
    of_bias = gradient.sum((0, 2, 3)) if to_bias else None
    ready = (*map(_ready, (gradient, x, weight)), None, *options)
    of_weight = _BACKWARD(*ready, [False, True, False])[1].float() if to_weight else None
    of_x = _BACKWARD(*ready, [True, False, False])[0].float() if to_x else None
    return of_x, of_weight, of_bias


def arrange(calls: list[Call], kept: set[Buffer]) -> list[Call]:
    """Return calls with the same effect on `kept` and on lasting tensors, and fewer copies."""
    convolutions = [call for call in calls if call.op in (_FORWARD, _BACKWARD)]
    if not convolutions:
        return calls
    shapes = {view.shape for call in convolutions for view in _images(call)}
    calls = _without_copies(_with_channels_last(calls, shapes, kept), kept)
    return [part for call in _with_rounded_gates(calls) for part in _in_parts(call)]


def _is_rewritten(x: Tensor, weight: Tensor) -> bool:
    return x.ndim == 4 and x.dtype == weight.dtype == torch.float32


def _dtype() -> torch.dtype:
    return torch.bfloat16 if uses_bfloat16() else torch.float32


def _are_ready(*tensors: Tensor) -> bool:
    return all((x.dtype, x.stride()) == (_dtype(), _channels_last(x.shape)) for x in tensors)


def _ready(x: Tensor) -> Tensor:
    if _are_ready(x):
        return x
    if x.shape[1] < _FEW_CHANNELS and x.stride() == _channels_last(x.shape):
        pixels = x.permute(0, 2, 3, 1)
        return pixels.flatten(1).to(_dtype()).view(pixels.shape).permute(0, 3, 1, 2)
    return x.to(_dtype(), copy=True, memory_format=torch.channels_last)


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def _images(convolution: Call) -> list[View]:
    views = [*map(convolution.arguments.get, _IMAGES), convolution.results[0]]
    return [view for view in views if view and len(view.shape) == 4]


def _with_channels_last(
    calls: list[Call], shapes: set[tuple[int, ...]], kept: set[Buffer]
) -> list[Call]:
    """A temporary may have any layout if it is never reshaped, and its users take any."""
    views: dict[Buffer, set[View]] = defaultdict(set)
    fixed = set(kept)
    for call in calls:
        for view in leaves([*call.arguments.values(), call.results]):
            if isinstance(view, View):
                views[view.buffer].add(view)
        if call.op not in _TAKE_ANY_LAYOUT and lower(call) is call:
            fixed |= call.reads | call.writes
    moved: dict[View, View] = {}
    for buffer, seen in views.items():
        if buffer.storage is None and buffer not in fixed:
            whole = max(seen, key=lambda view: math.prod(view.shape))
            if whole.shape in shapes and all(_is_corner(view, whole) for view in seen):
                strides = _channels_last(whole.shape)
                moved |= {view: replace(view, strides=strides) for view in seen}
    return [_seeing(call, lambda view: moved.get(view, view)) for call in calls]


def _is_corner(view: View, whole: View) -> bool:
    """Whether `whole` fills its buffer, and `view` is all of it or the start of some axes."""
    fills = math.prod(whole.shape) * whole.dtype.itemsize == whole.buffer.nbytes
    is_alike = replace(view, shape=whole.shape) == whole and 0 not in whole.strides
    return fills and is_alike and all(map(operator.le, view.shape, whole.shape))


def _without_copies(calls: list[Call], kept: set[Buffer]) -> list[Call]:
    """Drop each copy whose result is there already: as its source, or as an earlier copy."""
    last_read = {buffer: index for index, call in enumerate(calls) for buffer in call.reads}
    writes: dict[Buffer, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        for buffer in call.writes:
            writes[buffer].append(index)
    instead: dict[Buffer, Buffer] = {}
    made: dict[tuple[View, View], tuple[int, Buffer]] = {}
    remaining = []
    for index, call in enumerate(calls):
        call = _seeing(call, lambda v: replace(v, buffer=instead.get(v.buffer, v.buffer)))
        copy = call.results[0] if call.op in COPIES else None
        if copy and writes[copy.buffer] == [index] and copy.buffer not in kept:
            source = call.arguments["self"]
            wanted = replace(copy, buffer=source.buffer)
            first = index, source.buffer if wanted == source else copy.buffer
            since, there = first if wanted == source else made.setdefault((source, wanted), first)
            until = last_read.get(copy.buffer, index)
            changes = any(since < at <= until for at in writes[source.buffer])
            if there is not copy.buffer and not changes:
                instead[copy.buffer] = there
                continue
        remaining.append(call)
    return remaining


def _with_rounded_gates(calls: list[Call]) -> Iterator[Call]:
    """A ReLU's gradient needs only signs. If a bfloat16 copy gives them, no floats are stored."""
    rounded: dict[View, View] = {}
    for call in calls:
        source, result = call.arguments.get("self"), next(iter(call.results), None)
        is_gate = call.op is aten.threshold_backward.default and call.arguments["threshold"] == 0
        if is_gate and source in rounded:
            call = _reading(call, call.arguments | {"self": rounded[source]})
        rounded = {x: y for x, y in rounded.items() if not {x.buffer, y.buffer} & call.writes}
        if call.op in COPIES and source and result and result.dtype == torch.bfloat16:
            rounded[source] = result
        yield call


def _in_parts(call: Call) -> list[Call]:
    """Make large images a few at a time. Torch allocates each result anew, and we copy it."""
    result = call.results[0] if call.op in (_FORWARD, _BACKWARD) else None
    if result is None or any(call.results[1:]) or not (rows := result.shape[0]):
        return [call]
    size = math.prod(result.shape) * result.dtype.itemsize
    step = math.ceil(rows / min(math.ceil(size / _RESULT_BYTES), rows))

    def part(first: int, view: View) -> View:
        if view not in _images(call):
            return view
        shape = min(step, rows - first), *view.shape[1:]
        return replace(view, offset=view.offset + first * view.strides[0], shape=shape)

    return [_seeing(call, partial(part, first)) for first in range(0, rows, step)]


def _seeing(call: Call, change: Callable[[View], View]) -> Call:
    """Return the call with each of its views changed."""
    arguments = {key: replacing(value, View, change) for key, value in call.arguments.items()}
    return replace(_reading(call, arguments), results=replacing(call.results, View, change))


def _reading(call: Call, arguments: dict[str, Any]) -> Call:
    reads = {view.buffer for view in leaves(list(arguments.values())) if isinstance(view, View)}
    return replace(call, arguments=arguments, reads=reads)
