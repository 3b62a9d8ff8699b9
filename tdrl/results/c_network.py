"""An ONNX graph as a static C function, by the generator emx-onnx-cgen."""

import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tdrl.errors import TdrlError, printable

_MAX_WEIGHT_BYTES = 32 * 2**20  # their source is five times as large
_OPTIONS = (
    *("--model-name", "network", "--color", "never"),
    *("--large-temp-threshold", "0", "--large-weight-threshold", "0"),  # no heap, and no files
)
_COPY = """\
#include <stddef.h>

static inline void copy_bytes(void *to, const void *from, size_t size) {
    while (size--) ((unsigned char *)to)[size] = ((const unsigned char *)from)[size];
}
"""
_EDITS = {
    r"\A/\*.*?\*/\s*": "",  # it names temporary files
    r"^extern const [^\n]*\n": "",
    r"^(const EMX_UNUSED |void network\()": r"static \1",
    r"^_Bool network_load\(.*?^}\n\n": "",
    r"^#include <string.h>\n": _COPY,
    r"\bmemcpy\(": "copy_bytes(",
}
_UNFIT = {
    r"\bdouble\b": "double precision",
    r"#include (?!<(math|float|limits|stddef|stdint|stdbool)\.h>)|\b(m|c)alloc\(": "a C library",
    r"\bmem(set|cmp|move)\(|\bstr[a-z]+\(": "a C library",
    r"\n +static (?!const)": "a global state",
    r"\nstatic void network\(int ": "arrays whose size depends on the input",
}
_REMEDY = "Change the network, or export it with --format onnx."


@dataclass(frozen=True)
class CNetwork:
    """C source whose function `network` takes the graph's inputs and then its outputs.

    Attributes:
        weight_bytes: The size of its constants.
        temporaries: The size in bytes of each array that it keeps on the stack.
    """

    source: str
    weight_bytes: int
    temporaries: list[int]


def generate(model: Any) -> CNetwork:
    """Turn an `onnx_ir.Model` with fixed shapes into C. The model is changed on the way.

    Raises:
        TdrlError: It needs more than single precision, a fixed stack and `math.h`.
    """
    from onnxscript import ir

    _narrow(model.graph)
    weights = [value.const_value for value in model.graph.initializers.values()]
    if (size := sum(weight.nbytes for weight in weights)) > _MAX_WEIGHT_BYTES:
        raise TdrlError(
            f"The policy has {size / 2**20:.0f} MiB of weights, and a C file may hold "
            f"{_MAX_WEIGHT_BYTES >> 20}. {_REMEDY}"
        )
    if any(np.isnan(weight.numpy()).any() for weight in weights):  # C's fmaxf would hide them
        raise TdrlError(
            "The policy has weights that are NaN. Export an earlier one, such as --best."
        )
    for index, value in enumerate(list(model.graph.initializers.values())):
        if re.search(r"[^\w.]", value.name, re.ASCII):  # names end up in comments
            value.name = f"constant.{index}"
    source = _run_generator(ir.to_proto(model).SerializeToString())
    for pattern, replacement in _EDITS.items():
        source = re.sub(pattern, replacement, source, flags=re.DOTALL | re.MULTILINE)
    code = re.sub(r"/\*.*?\*/|^static const EMX_UNUSED [^;]*;", "", source, flags=re.S | re.M)
    for pattern, need in _UNFIT.items():
        if re.search(pattern, code):
            raise TdrlError(f"In C, one of the network's operations would need {need}. {_REMEDY}")
    body = code[code.index("static void network(") :]
    arrays = re.findall(r"^ +(\w+) \w+((?:\[\d+\])+);", body, re.MULTILINE)
    return CNetwork(source, size, [_bytes(*array) for array in arrays])


def _run_generator(model: bytes) -> str:
    """It installs a package named `shared`, which in this process may be one of the user's."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "network.onnx").write_bytes(model)
        command = [sys.executable, "-P", "-m", "emx_onnx_cgen", "compile", str(path), *_OPTIONS]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            lines = (result.stderr.strip() or result.stdout.strip() or "no message").splitlines()
            cause = printable(lines[-1].removeprefix("Result: ").split(" Hint:")[0].rstrip("."))
            raise TdrlError(f"emx-onnx-cgen cannot write the network in C: {cause:.300}. {_REMEDY}")
        return path.with_suffix(".c").read_text(encoding="utf-8")


def _narrow(graph: Any) -> None:
    """Make all reals float32, and let them become 64-bit integers only by way of 32 bits.

    A microcontroller does anything else in software, in double precision.
    """
    from onnxscript import ir

    kinds = ir.DataType
    reals = kinds.DOUBLE, kinds.FLOAT16, kinds.BFLOAT16
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        if value.dtype in reals:
            value.dtype = kinds.FLOAT
            if value.const_value is not None:
                narrow = value.const_value.numpy().astype(np.float32)
                value.const_value = ir.tensor(narrow, name=value.name)
    for cast in [node for node in graph if node.op_type == "Cast"]:
        if cast.attributes["to"].value in reals:
            cast.attributes["to"] = ir.AttrInt64("to", kinds.FLOAT)
        if {cast.inputs[0].dtype, cast.attributes["to"].value} == {kinds.FLOAT, kinds.INT64}:
            between = ir.node("Cast", cast.inputs, {"to": int(kinds.INT32)})
            graph.insert_before(cast, between)
            cast.replace_input_with(0, between.outputs[0])


def _bytes(kind: str, dimensions: str) -> int:
    bits = re.search(r"\d+", kind)
    element = int(bits[0]) // 8 if bits else 1 if "bool" in kind.lower() else 4
    return element * math.prod(map(int, re.findall(r"\d+", dimensions)))
