"""Doing once what a recurrent cell would do to its weights in each of its steps."""

from collections import Counter, defaultdict
from dataclasses import replace

from tdrl.tracing.precision import are_wide, uses_bfloat16
from tdrl.tracing.tape import Buffer, Call, View, aten

_OFTEN = 3  # from so many uses on, a copy of a transposed factor pays


def share_products(calls: list[Call], kept: set[Buffer]) -> list[Call]:
    """Return calls with the same effect on `kept` and on lasting tensors, up to rounding."""
    return _transposed_once(_joined(calls, kept))


def _transposed_once(calls: list[Call]) -> list[Call]:
    """Each product would transpose its right factor, which for few rows takes half of its time."""
    versions: Counter[Buffer] = Counter()
    users: dict[tuple[View, int], list[Call]] = defaultdict(list)
    for call in calls:
        if call.op is aten.mm.default and not call.rounded:
            right = call.arguments["mat2"]
            users[right, versions[right.buffer]].append(call)
        versions.update(call.writes)
    instead: dict[Call, list[Call]] = {}
    for (right, _), products in users.items():
        if len(products) >= _OFTEN and right.strides[1] > 1:
            copy = _new_matrix(right.shape[0], right.shape[1], like=right)
            for product in products:
                instead[product] = [_with_factors(product, product.arguments["self"], copy)]
            clone = Call(aten.clone.default, {"self": right}, [copy], {right.buffer}, {copy.buffer})
            instead[products[0]].insert(0, clone)
    return [new for call in calls for new in instead.get(call, [call])]


def _joined(calls: list[Call], kept: set[Buffer]) -> list[Call]:
    """A weight's gradient, A1 @ B1 + A2 @ B2 + ..., becomes [A1, A2, ...] @ [B1; B2; ...]."""
    uses = Counter(buffer for call in calls for buffer in (*call.reads, *call.writes))
    sums: dict[View | None, list[Call]] = {}  # the products and additions that make up each
    for call in calls:
        if call.op is aten.mm.default and _is_shallow(call):
            sums[call.results[0]] = [call]
        elif call.op is aten.add.Tensor and len(terms := set(call.arguments.values())) == 2:
            is_private = (v in sums and uses[v.buffer] == 2 and v.buffer not in kept for v in terms)
            if all(is_private) and len({(v.shape, v.dtype) for v in terms}) == 1:
                first, second = (sums.pop(call.arguments[key]) for key in ("self", "other"))
                sums[call.results[0]] = [*first, *second, call]
    instead: dict[Call, list[Call]] = {}
    for total, members in sums.items():
        if total is not None and len(members) > 1:
            instead |= _as_one(members, total)
    return [new for call in calls for new in instead.get(call, [call])]


def _is_shallow(product: Call) -> bool:
    """Whether copying its factors takes less than adding its result."""
    (rows, depth), columns = product.arguments["self"].shape, product.arguments["mat2"].shape[1]
    return bool(0 < depth * (rows + columns) <= rows * columns)


def _as_one(members: list[Call], total: View) -> dict[Call, list[Call]]:
    """Each product copies its factors, which may change later, and the last addition multiplies."""
    products = [call for call in members if call.op is aten.mm.default]
    depth, done = sum(product.arguments["mat2"].shape[0] for product in products), 0
    left, right = (_new_matrix(depth, width, like=total) for width in total.shape)
    instead: dict[Call, list[Call]] = {call: [] for call in members}
    for product in products:
        parts = _transposed(product.arguments["self"]), product.arguments["mat2"]
        for whole, part in zip((left, right), parts, strict=True):
            place = replace(whole, offset=done * whole.shape[1], shape=part.shape)
            arguments, reads = {"self": place, "src": part}, {whole.buffer, part.buffer}
            instead[product] += [Call(aten.copy_.default, arguments, [None], reads, {whole.buffer})]
        done += parts[1].shape[0]
    product = _with_factors(products[0], _transposed(left), right)
    product.rounded = uses_bfloat16() and are_wide(left, right)
    instead[members[-1]] = [replace(product, results=[total], writes={total.buffer})]
    return instead


def _with_factors(product: Call, left: View, right: View) -> Call:
    arguments = {"self": left, "mat2": right}
    return replace(product, arguments=arguments, reads={left.buffer, right.buffer})


def _new_matrix(rows: int, columns: int, like: View) -> View:
    buffer = Buffer(rows * columns * like.dtype.itemsize, like.buffer.device)
    return View(buffer, like.dtype, 0, (rows, columns), (columns, 1))


def _transposed(matrix: View) -> View:
    return replace(matrix, shape=matrix.shape[::-1], strides=matrix.strides[::-1])
