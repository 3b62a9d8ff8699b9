"""The operations that have C++ of their own. Fields are the names of their arguments in torch."""

import torch

TYPES = {
    torch.float32: "float",
    torch.bfloat16: "Bfloat",  # only to and from float, for convolutions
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
    "logical_xor": "({self} != 0) != ({other} != 0)",
    "isinf": "({self} == INFINITE) | ({self} == -INFINITE)",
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
    "abs": "absolute({self})",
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
# Only for a divisor that is a positive Python number, since dividing by 0 would end the process.
INTEGER = {
    "floor_divide": "{self} / {other} - ({self} % {other} < 0)",
    "remainder": "{self} % {other} + {other} * ({self} % {other} < 0)",
}
FLOAT = {
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "clamp": "lesser(greater({self}, {min}), {max})",
    "lerp": "interpolate({self}, {end}, {weight})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "round": "__builtin_rintf({self})",
    "floor": "__builtin_floorf({self})",
    "ceil": "__builtin_ceilf({self})",
    "sqrt": "__builtin_sqrtf({self})",
    "rsqrt": "1 / __builtin_sqrtf({self})",
    "pow": "power({self}, {exponent})",
    "exp": "exponential({self})",
    "expm1": "exponential_less_one({self})",
    "erf": "error_function({self})",
    "sin": "sine({self})",
    "cos": "sine({self}, 0.5)",
    "atanh": "0.5f * (log_one_plus({self}) - log_one_plus(-{self}))",
    "log": "logarithm({self})",
    "log1p": "log_one_plus({self})",
    "tanh": "hyperbolic_tangent({self})",
    "sigmoid": "sigmoid({self})",
    "silu": "{self} * sigmoid({self})",
    "leaky_relu": "choose({self} > 0, {self}, {self} * {negative_slope})",
    "leaky_relu_backward": "choose({self} > 0, {grad_output}, {grad_output} * {negative_slope})",
    "elu": "{scale} * choose({self} > 0, {self},"
    " {alpha} * exponential_less_one({self} * {input_scale}))",
    "elu_backward": "{grad_output} * choose({self_or_result} <= 0, {input_scale} * ({is_result}"
    " ? {self_or_result} + {alpha} * {scale}"
    " : {alpha} * {scale} * exponential({self_or_result} * {input_scale})), {scale})",
    "mish": "{self} * mish_gate({self})",
    "mish_backward": "{grad_output} * (mish_gate({self})"
    " + {self} * sigmoid({self}) * (1 - mish_gate({self}) * mish_gate({self})))",
    "hardtanh": "lesser(greater({self}, {min_val}), {max_val})",
    "hardtanh_backward": "zero_if(!(({self} > {min_val}) & ({self} < {max_val})), {grad_output})",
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
# These work along `dim`, and see each tensor as a `Lane`; their results are `result` and `result1`.
# One with an `index` runs for each entry `i` of it, and any other once for each lane.
ROUTINES = {
    "gather": "{result}[i] = {self}[within({index}[i], {self}.size, failed)];",
    "scatter": "{self}[within({index}[i], {self}.size, failed)] = {src}[i];",
    "scatter_add": "{self}[within({index}[i], {self}.size, failed)] += {src}[i];",
    "argmax": "{result}[0] = position_of_extreme({self}, true);",
    "argmin": "{result}[0] = position_of_extreme({self}, false);",
    "sort": "sort({self}, {descending}, {result}, {result1});",
    "cumsum": "running_sum({self}, {result});",
}
GATHER_ROWS = (
    "__builtin_memcpy(&{result}[i], &{self}[within({index}[i], {self}.size, failed)],"
    " COUNT * sizeof {result}[0]);"
)


def formula(name: str, dtype: torch.dtype) -> str | None:
    """Return the C++ of an elementwise operation whose result has `dtype`, if there is any."""
    special = {torch.float32: FLOAT, torch.bool: BOOL}.get(dtype, INTEGER)
    return TESTS.get(name) or ANY_TYPE.get(name) or special.get(name)
