"""Elementwise operations in C++. Fields are the names of an operation's arguments in torch."""

import torch

TYPES = {
    torch.float32: "float",
    torch.int64: "long long",
    torch.int32: "int",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
}

# Their operands keep their own types. All others' are converted to the type of the result.
TESTS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "isnan": "{self} != {self}",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
    "logical_not": "!{self}",
}
ANY_TYPE = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    **dict.fromkeys(("sign", "sgn"), "({self} > 0) - ({self} < 0)"),
    "scalar_tensor": "{s}",
    "fill": "{value}",
    "copy": "{src}",
    "where": "choose({condition}, {self}, {other})",
    "masked_fill": "choose({mask}, {value}, {self})",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "relu": "zero_if({self} < 0, {self})",
    "minimum": "lesser({self}, {other})",
    "maximum": "greater({self}, {other})",
    "clamp_min": "greater({self}, {min})",
    "clamp_max": "lesser({self}, {max})",
}
BOOL = {
    "bitwise_not": "!{self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
}
FLOAT = {
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "clamp": "lesser(greater({self}, {min}), {max})",
    "lerp": "interpolate({self}, {end}, {weight})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "abs": "__builtin_fabsf({self})",
    "floor": "__builtin_floorf({self})",
    "ceil": "__builtin_ceilf({self})",
    "sqrt": "__builtin_sqrtf({self})",
    "rsqrt": "1 / __builtin_sqrtf({self})",
    "pow": "power({self}, {exponent})",
    "exp": "exponential({self})",
    "log": "logarithm({self})",
    "log1p": "log_one_plus({self})",
    "tanh": "hyperbolic_tangent({self})",
    "sigmoid": "sigmoid({self})",
    "silu": "{self} * sigmoid({self})",
    "softplus": "choose({beta} * {self} > {threshold}, {self},"
    " log_one_plus(exponential({beta} * {self})) / {beta})",
    "softplus_backward": "{grad_output}"
    " * choose({beta} * {self} > {threshold}, 1.f, sigmoid({beta} * {self}))",
    "threshold_backward": "zero_if({self} <= {threshold}, {grad_output})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * {output} * (1 - {output})",
}
# The value to start from, and how the next one joins it.
REDUCTIONS = {
    "sum": ("0", "{} + {}"),
    "amin": ("INFINITE", "lesser({}, {})"),
    "amax": ("-INFINITE", "greater({}, {})"),
}


def formula(name: str, dtype: torch.dtype) -> str | None:
    special = {torch.float32: FLOAT, torch.bool: BOOL}.get(dtype, {})
    return TESTS.get(name) or ANY_TYPE.get(name) or special.get(name)
