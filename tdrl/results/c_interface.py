"""The header of a policy in C, and the functions that it declares."""

import hashlib
import json
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdrl.errors import TdrlError, printable
from tdrl.results.c_network import CNetwork
from tdrl.spaces import ActionSpace, Feature, Leaf, Spaces

_TYPES = {torch.float32: "float", torch.int32: "int32_t", torch.uint8: "uint8_t"}
_OWN_HEADERS = "math", "float", "limits", "stddef", "stdint", "stdbool"
_CALL_BYTES = 512  # of stack, for the frames of our functions and of libm's
_ALIGNMENT = 16
_MAX_LISTED = 32  # ranges, in the comment on an array
_FOR_GCC = """\
#if defined(__GNUC__) && !defined(__clang__)
/* Otherwise GCC turns loops into calls of memcpy and memset. */
#pragma GCC optimize("no-tree-loop-distribute-patterns")
/* Otherwise it merges functions that differ in an array's size, and then warns of that size. */
#define EMX_NODE_FN static inline __attribute__((no_icf))
#endif"""


@dataclass(frozen=True)
class Array:
    """An array that the network takes or gives, without its batch dimension.

    Attributes:
        kind: The C type of its elements.
        about: The lines that describe it in the header.
        feature: The part of the observation, or the mask, that it is.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    about: tuple[str, ...] = ()
    feature: Feature | None = None

    @classmethod
    def like(cls, name: str, example: Tensor, *about: str) -> "Array":
        """Describe a tensor with a batch dimension."""
        return cls(name, _TYPES[narrow(example).dtype], tuple(example.shape[1:]), about)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """Its size in memory."""
        return self.size * (1 if self.kind == "uint8_t" else 4)


def narrow(array: Tensor) -> Tensor:
    """Return an array in the type that it has in C."""
    if array.dtype in _TYPES:
        return array
    return array.float() if array.is_floating_point() else array.int()


def describe_input(name: str, example: Tensor, feature: Feature, spaces: Spaces) -> Array:
    """Describe a part of the observation, or a mask."""
    if feature in spaces.masks:
        whose = f" of the agent {feature.path[0]!r}" if spaces.agents else ""
        about = [f"The action mask{whose}: a flag for each value, which is 0 if that is forbidden."]
        if len(counts := spaces.action.counts) > 1:
            about.append(f"The action's choices follow one another, with {list(counts)} values.")
    elif spaces.corrected and feature == spaces.features[-1]:
        about = ["What your controller sets at this step. The action is that plus the correction."]
    else:
        about = [f"The env's {feature.name}, in the env's own units: do not scale it."]
        ends = zip(feature.starts, feature.categories, strict=True)
        about += _ranges([(start, start + count - 1) for start, count in ends])
        if spaces.agents:
            absent = "a value outside that range" if feature.categories else "zeros"
            about.append(f"Give {absent} while the agent is absent.")
    return replace(Array.like(name, example, *about), feature=feature)


def describe_actions(
    examples: dict[str, Tensor], space: ActionSpace, agents: Sequence[str | int]
) -> list[Array]:
    """Describe each array of the action."""
    ends = np.transpose(space.limits) + space.offsets[:, None]
    if (abs(ends[space.is_whole]) >= 2**31).any():
        raise TdrlError("The action's integers do not fit C's int32_t. Export with --format onnx.")
    ranges = [
        (int(low), int(high)) if is_whole else (low, high)
        for (low, high), is_whole in zip(ends.tolist(), space.is_whole, strict=True)
    ]
    order = [f"It is that of each agent in turn: {', '.join(map(repr, agents))}."] if agents else []
    leaves = space.leaves or [Leaf(columns=tuple(space.columns))]
    return [
        Array.like(
            name,
            example,
            f"The env's {leaf.name}, in the env's own units.",
            *order,
            *_ranges([ranges[column] for column in leaf.columns]),
        )
        for (name, example), leaf in zip(examples.items(), leaves, strict=True)
    ]


def describe_carried(name: str, example: Tensor) -> Array:
    """Describe a field of the state."""
    if name.startswith("last_"):
        return Array.like(name, example, "If the plant got something else, write that here.")
    return Array.like(name, example)


def check_name(path: Path) -> None:
    """Refuse a file name that cannot stand in an `#include`."""
    if re.search(r"[\"'\\]|\?\?", path.stem) or not path.stem.isprintable():
        raise TdrlError(printable(f"C cannot include a file named {path.stem}.h. Choose another."))
    if path.stem.lower() in _OWN_HEADERS:
        raise TdrlError(f"{path.stem}.h would hide C's own header. Choose another name.")


class CInterface:
    """The two files of a policy in C. Their global names start with the name of the file.

    Args:
        network: It takes the inputs, what is carried and `is_init`, and gives the actions and then
            what is carried.
        record: The export's format, `env`, `action_repeat` and `period`.
    """

    def __init__(
        self,
        stem: str,
        network: CNetwork,
        spaces: Spaces,
        arrays: tuple[Sequence[Array], Sequence[Array], Sequence[Array]],
        record: dict[str, Any],
    ) -> None:
        self._stem, self._network, self._spaces, self._record = stem, network, spaces, record
        self._name = _identifier(stem, "policy")
        self._macro = self._name.upper()
        taken: set[str] = set()
        self._inputs, self._actions, self._carried = (
            [replace(array, name=_unique(array.name, taken)) for array in group] for group in arrays
        )
        sizes = [*network.temporaries, *(a.bytes for a in (*self._actions, *self._carried))]
        self.stack_bytes = _CALL_BYTES + sum(size + -size % _ALIGNMENT for size in sizes)
        text = repr((network.source, self._inputs, self._actions, self._carried, record))
        self._checksum = f"0x{hashlib.sha256(text.encode()).hexdigest()[:8]}u"

    @property
    def declarations(self) -> list[str]:
        """The functions' prototypes, with the sizes as numbers."""
        step = f"int {self._name}_step({', '.join(self._parameters(named_sizes=False))})"
        return [self._reset, step] if self._carried else [step]

    def header(self) -> str:
        """Return the text of the `.h` file."""
        macro, env = self._macro, self._record["env"]
        parts = [
            self._title(f"A trained policy{f' for the env {env}' if env else ''}."),
            f"#ifndef {macro}_TDRL_H\n#define {macro}_TDRL_H",
            "#include <stdint.h>",
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            *self._timing(),
            _comment(
                "The constants in flash, beside the code; and the most stack that a step takes."
            )
            + f"\n#define {macro}_WEIGHT_BYTES {self._network.weight_bytes}"
            + f"\n#define {macro}_STACK_BYTES {self.stack_bytes}",
            _comment("It tells this export from any other.")
            + f"\n#define {macro}_CHECKSUM {self._checksum}",
            *(self._define_size(array, "Input") for array in self._inputs),
            *(self._define_size(array, "Output") for array in self._actions),
        ]
        if self._carried:
            fields = "".join(
                f"    {a.kind} {a.name}[{a.size}];{f'  {_comment(*a.about)}' if a.about else ''}\n"
                for a in self._carried
            )
            parts += [
                _comment("What the policy remembers between steps. Keep one for each plant.")
                + f"\ntypedef struct {{\n{fields}    uint8_t has_begun;\n}} {self._name}_state;",
                _comment("Call it before the first step of each episode.") + f"\n{self._reset};",
            ]
        faults = "a float is not finite"
        if not self._spaces.agents:
            features = self._spaces.features
            faults += ", an integer is out of range" if any(f.categories for f in features) else ""
            faults += ", the mask allows no choice" if self._spaces.masks else ""
        parts += [
            _comment(
                "Writes the action, and returns 0. It is reentrant.",
                f"Returns 1, and changes nothing, if {' or '.join(faults.rsplit(', ', 1))}.",
            )
            + f"\n{self._step};",
            "#ifdef __cplusplus\n}\n#endif",
            "#endif\n",
        ]
        return "\n\n".join(parts)

    def source(self) -> str:
        """Return the text of the `.c` file."""
        parts = [
            self._title("The network's functions were written by emx-onnx-cgen."),
            f'#include "{self._stem}.h"',
            f"#if {self._macro}_CHECKSUM != {self._checksum}\n"
            '#error "The header is from another export. Export the policy again."\n#endif',
            _FOR_GCC,
            self._network.source.strip(),
        ]
        if self._carried:
            lines = [_each(a.size, f"state->{a.name}[i] = 0;") for a in self._carried]
            parts.append(_function(self._reset, [*lines, "state->has_begun = 0;"]))
        return "\n\n".join([*parts, _function(self._step, self._step_body())]) + "\n"

    @property
    def _reset(self) -> str:
        return f"void {self._name}_reset({self._name}_state *state)"

    @property
    def _step(self) -> str:
        return f"int {self._name}_step(\n    " + ",\n    ".join(self._parameters()) + ")"

    def _parameters(self, named_sizes: bool = True) -> list[str]:
        size = self._size_macro if named_sizes else lambda array: str(array.size)
        return [
            *([f"{self._name}_state *state"] if self._carried else []),
            *(f"const {a.kind} {a.name}[{size(a)}]" for a in self._inputs),
            *(f"{a.kind} {a.name}[{size(a)}]" for a in self._actions),
        ]

    def _step_body(self) -> list[str]:
        results = [*self._actions, *self._carried]
        lines = [f"{array.kind} new_{array.name}[{array.size}];" for array in results]
        given = [array.name for array in self._inputs]
        if self._carried:
            lines.append("const _Bool is_init = !state->has_begun;")
            given += [*(f"state->{array.name}" for array in self._carried), "&is_init"]
        arguments = [f"(const void *){name}" for name in given]
        arguments += [f"(void *)new_{array.name}" for array in results]
        lines += [
            *self._checks(),
            "network(",
            *textwrap.indent(",\n".join(arguments), "    ").split("\n"),
        ]
        lines[-1] += ");"
        lines += [_each(a.size, f"{a.name}[i] = new_{a.name}[i];") for a in self._actions]
        lines += [_each(a.size, f"state->{a.name}[i] = new_{a.name}[i];") for a in self._carried]
        return [*lines, *(["state->has_begun = 1;"] if self._carried else []), "return 0;"]

    def _checks(self) -> list[str]:
        """The network would turn these faults into an action that looks right."""
        floats = [array for array in self._inputs if array.kind == "float"]
        lines = [_each(a.size, f"if (!isfinite({a.name}[i])) return 1;") for a in floats]
        if self._spaces.agents:  # an absent one has no category, and no choice
            return lines
        by_feature = {array.feature: array for array in self._inputs}
        for feature in self._spaces.features:
            cell, first = f"{by_feature[feature].name}[i]", 0
            for (low, count), run in groupby(zip(feature.starts, feature.categories, strict=True)):
                check = f"if ({cell} < {low} || {cell} > {low + count - 1}) return 1;"
                lines.append(_each(end := first + len(list(run)), check, first))
                first = end
        masks = [by_feature[feature] for feature in self._spaces.masks]
        cells = [f"!{mask.name}[{i}]" for mask in masks for i in range(mask.size)]
        for count in self._spaces.action.counts if masks else ():
            check, cells = f"if ({' && '.join(cells[:count])}) return 1;", cells[count:]
            lines += textwrap.wrap(check, 92, subsequent_indent="    ", break_long_words=False)
        return lines

    def _title(self, line: str) -> str:
        mark = json.dumps({key: self._record[key] for key in ("format", "version")})
        needs = "C99 in single precision. It allocates nothing, and links against libm alone."
        return _comment(line, needs, f"Generated, so do not edit: {mark}")

    def _timing(self) -> list[str]:
        repeat, period = self._record["action_repeat"], self._record["period"]
        repeats, lasts = f"{self._macro}_ACTION_REPEAT", f"{self._macro}_PERIOD"
        first = _comment(f"{repeats} is not defined: the policy came without its run.")
        second = _comment(f"{lasts} is not defined: no period is known from training.")
        if repeat is not None:
            first = _comment("Hold each action for this many of the env's steps, as in training.")
            first += f"\n#define {repeats} {repeat}"
        if period is not None:
            call = f"Call {self._name}_step every {period * (repeat or 1):g} s."
            second = _comment(f"The seconds that one of the env's steps lasts. {call}")
            second += f"\n#define {lasts} {period!r}f"
        return [first, second]

    def _size_macro(self, array: Array) -> str:
        return f"{self._macro}_{array.name.upper()}_SIZE"

    def _define_size(self, array: Array, role: str) -> str:
        first, *rest = array.about
        shape = [f"Its shape is {list(array.shape)}, row by row."] if len(array.shape) > 1 else []
        about = _comment(f"{role} `{array.name}`. {first}", *shape, *rest)
        return f"{about}\n#define {self._size_macro(array)} {array.size}"


def _ranges(ranges: Sequence[tuple[float, float]]) -> list[str]:
    """Lines such as `[0..2]: from -1 to 1`."""
    lines: list[str] = []
    for (low, high), run in groupby(enumerate(ranges), key=lambda pair: pair[1]):
        first, *rest = (index for index, _ in run)
        ends = (f"{end:.7g}" if isinstance(end, float) else end for end in (low, high))
        lines.append(f"[{first}{f'..{rest[-1]}' if rest else ''}]: from {{}} to {{}}".format(*ends))
    return lines if len(lines) <= _MAX_LISTED else [*lines[:_MAX_LISTED], "and so on."]


def _identifier(text: str, lead: str) -> str:
    """ASCII letters, digits and single underscores. `lead` comes first if a letter does not."""
    spelled = "".join(c if c.isascii() or not c.isalnum() else f"u{ord(c):04x}" for c in text)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    return name if name[:1].isalpha() else f"{lead}_{name}".rstrip("_")


def _unique(text: str, taken: set[str]) -> str:
    """Names must differ in more than case, since macros are made from them."""
    name = base = _identifier(text, "agent")
    count = 1
    while name.upper() in taken:
        name = f"{base}_{(count := count + 1)}"
    taken.add(name.upper())
    return name


def _comment(*lines: str) -> str:
    """No text can end the comment, open another in it, or form a trigraph."""
    safe = (re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1 ", printable(line)) for line in lines)
    wrapped = (part for line in safe for part in textwrap.wrap(line, 94, break_long_words=False))
    return "/* " + "\n * ".join(wrapped) + " */"


def _each(end: int, statement: str, first: int = 0) -> str:
    return f"for (int32_t i = {first}; i < {end}; ++i) {statement}"


def _function(prototype: str, lines: Sequence[str]) -> str:
    return f"{prototype}\n{{\n" + "".join(f"    {line}\n" for line in lines) + "}"
