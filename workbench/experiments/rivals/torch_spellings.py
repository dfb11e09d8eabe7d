"""Each operation as PyTorch's users write it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder, spans_of
from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import TABLE, is_elementwise
from workbench.experiments.rivals.portable import Unsupported

#: A format string over the operands, the parameters and the result's `shape`; or a function of the
#: operation that gives one.
Spelling = str | Callable[[Op], str]

_SAME = """exp exp2 expm1 log log1p log2 sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh
    acosh atanh atan2 erf erfc lgamma digamma abs sign floor ceil relu logaddexp nextafter"""
_OPERATORS = {
    kind: TABLE[kind].code or "" for kind in "add sub mul div eq ne lt le gt ge and or xor".split()
}


def dtype_of(dtype: Any) -> str:
    if (name := np.dtype(dtype).name) in ("uint16", "uint32", "uint64"):
        raise Unsupported(f"it computes with values of the type {name}")
    return f"torch.{name}"


def _unspelled(op: Op, case: str = "") -> Unsupported:
    return Unsupported(f"the translation has no spelling for {op.kind}{case}")


def _subscript(op: Op, dropped: Sequence[int] = ()) -> str:
    items = [
        str(x.start) if k in dropped else ":" if len(x) == n else f"{x.start}:{x.stop}:{x.step}"
        for k, (x, n) in enumerate(zip(spans_of(op.params), op.args[0].shape, strict=True))
    ]
    while len(items) > 1 and items[-1] == ":":
        items.pop()
    return f"{{0}}[{', '.join(items)}]"


def _dot(op: Op) -> str:
    (left, right), (batch, _) = op.params["dims"]
    ranks = [len(x.shape) for x in op.args]
    if (
        len(left) == 1
        and not batch
        and ranks[1] <= 2
        and (ranks[0] <= 2 or left[0] == ranks[0] - 1)
    ):
        return f"{{0}}{'.T' * (left[0] != ranks[0] - 1)} @ {{1}}{'.T' * (right[0] != 0)}"
    a, b, out = ("".join(chr(ord("a") + k) for k in x) for x in subscripts_of(op))
    return f"torch.einsum('{a},{b}->{out}', {{0}}, {{1}})"


def _take(op: Op) -> str:
    rank = len(op.args[1].shape)
    # An index with no axis would be read as a Python number, which ends a compiled graph.
    return ("{0}.index_select(0, {1}.reshape(1))[0]", "{0}.index_select(0, {1})", "{0}[{1}]")[
        min(rank, 2)
    ]


def _put(op: Op) -> str:
    index, update = ("{1}", "{2}") if op.args[1].shape else ("{1}.reshape(1)", "{2}[None]")
    if op.params["how"] == "add":
        return f"{{0}}.index_add(0, {index}, {update})"
    return f"{{0}}.index_put(({index},), {update})"


def _cumulative(op: Op) -> str:
    call = {"cumlogsumexp": "logcumsumexp"}.get(op.kind, op.kind) + "({axis})"
    call += ".values" * (op.kind in ("cummax", "cummin"))
    call += f".to({dtype_of(op.result.dtype)})" * (not op.result.type.is_float)
    return (
        f"{{0}}.flip({{axis}}).{call}.flip({{axis}})" if op.params["reverse"] else f"{{0}}.{call}"
    )


def _softmax(op: Op) -> str:
    if len(axes := op.params["axes"]) == 1:
        return f"{{0}}.{op.kind}({axes[0]})"
    return f"{{0}}.flatten().{op.kind}(0).reshape({{shape}})"


def _reduced(code: str) -> Spelling:
    """For a whole call, which may keep the axes that it reduces."""
    return lambda op: code.replace("KEEP", str(len(op.result.shape) == len(op.args[0].shape)))


def _sort(op: Op) -> str:
    if op.params["num_keys"] > 1:
        raise _unspelled(op, " by several keys")
    return "sorted_by_first({dimension}, {all})" + "[0]" * (len(op.args) == 1)


def _triangular_solve(op: Op) -> str:
    is_flipped = op.params["transpose_a"]
    options = f"upper={op.params['lower'] == is_flipped}, left={{left_side}}"
    options += ", unitriangular={unit_diagonal}"
    return f"torch.linalg.solve_triangular({{0}}{'.mT' * is_flipped}, {{1}}, {options})"


def _padded(code: str, padding: Sequence[Sequence[int]], value: str = "0") -> str:
    ends = tuple(int(k) for pair in reversed(padding) for k in pair)
    return f"F.pad({code}, {ends}, value={value})" if any(ends) else code


def _convolution(op: Op) -> str:
    params, (image, kernel, out) = op.params, op.params["dimension_numbers"]
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] > 1 or len(out) > 5:
        raise _unspelled(op, " that is transposed, or has over three dimensions")
    x, padding = f"{{0}}.permute({image})", tuple(int(low) for low, _ in params["padding"])
    if not all(0 <= low == high for low, high in params["padding"]):
        x, padding = _padded(x, params["padding"]), (0,) * len(padding)
    options = f"None, {{window_strides}}, {padding}, {{rhs_dilation}}, {{feature_group_count}}"
    order = tuple(map(out.index, range(len(out))))
    return f"F.conv{len(padding)}d({x}, {{1}}.permute({kernel}), {options}).permute({order})"


def _pooling(op: Op) -> str:
    params, is_sum = op.params, op.kind.endswith("sum")
    sizes, strides = params["window_dimensions"], params["window_strides"]
    axes = tuple(k for k, own in enumerate(zip(sizes, strides, strict=True)) if own != (1, 1))
    if {*params["base_dilation"], *params["window_dilation"]} != {1} or not 1 <= len(axes) <= 3:
        raise _unspelled(op, " with these windows")
    last = tuple(range(-len(axes), 0))
    x = _padded("{0}", params["padding"], "0" if is_sum else "-math.inf")
    lead = [n for k, n in enumerate(op.result.shape) if k not in axes]
    own = [tuple(x[k] for k in axes) for x in (sizes, strides, op.result.shape)]
    x = f"{x}.movedim({axes}, {last})" + ("[None, None]", "[None]", "", "")[min(len(lead), 3)]
    x += f".flatten(0, {len(lead) - 2})" * (len(lead) > 2)
    pooled = f"F.{'avg' if is_sum else 'max'}_pool{len(axes)}d({x}, {own[0]}, {own[1]})"
    scale = f" * {int(np.prod(sizes))}" * is_sum
    return f"{pooled}.reshape({(*lead, *own[2])}).movedim({last}, {axes}){scale}"


def _total(method: str) -> Spelling:
    """PyTorch would widen integers."""
    return lambda op: method + f".to({dtype_of(op.result.dtype)})" * (not op.result.type.is_float)


TENSORS: dict[str, Spelling] = {
    **{kind: f"torch.{kind}({{all}})" for kind in _SAME.split()},
    **_OPERATORS,
    "neg": "-{0}",
    "not": "~{0}",
    "pow": "{0} ** {1}",
    "integer_pow": "{0} ** {y}",
    "one_minus_square": "1 - {0} ** 2",
    "cbrt": "{0}.sign() * {0}.abs() ** (1 / 3)",
    "quotient": "torch.div({all}, rounding_mode='trunc')",
    "rem": "torch.fmod({all})",
    "max": "torch.maximum({all})",
    "min": "torch.minimum({all})",
    "clamp": "torch.clamp({1}, {0}, {2})",
    "round": lambda op: (
        "{0}.round()" if op.params["rounding_method"] else "({0} + {0}.sign() / 2).trunc()"
    ),
    "logistic": "torch.sigmoid({0})",
    "softplus": "F.softplus({0}, threshold=40)",
    "erf_inv": "torch.erfinv({0})",
    "bessel_i0e": "torch.special.i0e({0})",
    "bessel_i1e": "torch.special.i1e({0})",
    "is_finite": "{0}.isfinite()",
    "select": "torch.where({all})",
    "stop_gradient": "{0}.detach()",
    "unspecified": "{0}",
    "barrier": "{0}",
    "convert": lambda op: f"{{0}}.to({dtype_of(op.result.dtype)})",
    "iota": lambda op: f"torch.arange({{size}}, dtype={dtype_of(op.result.dtype)})",
    "reshape": "{0}.reshape({shape})",
    "broadcast": "{0}.expand({shape})",
    "transpose": "{0}.permute({axes})",
    "reverse": "{0}.flip({axes})",
    "slice": _subscript,
    "concat": "torch.cat([{all}], {axis})",
    "take": _take,
    "put": _put,
    "sum": _total("{0}.sum({axes})"),
    "prod": lambda op: "{0}" + "".join(f".prod({k})" for k in op.params["axes"][::-1]),
    **{kind: f"{{0}}.{kind}({{axes}})" for kind in ("amax", "amin", "any", "all")},
    **{kind: _total(f"{{0}}.{kind}({{axes[0]}})") for kind in ("argmax", "argmin")},
    **dict.fromkeys("cumsum cumprod cummax cummin cumlogsumexp".split(), _cumulative),
    "dot": _dot,
    "logsumexp": _reduced("{0}.logsumexp({axes}, KEEP)"),
    "norm": _reduced("torch.linalg.vector_norm({0}, 2, {axes}, KEEP)"),
    "softmax": _softmax,
    "log_softmax": _softmax,
    "solve": lambda op: (
        "torch.linalg.solve({0}, {1}[..., None])[..., 0]"
        if op.params["is_vector"] and len(op.args[1].shape) > 1
        else "torch.linalg.solve({all})"
    ),
    "slogdet": "torch.linalg.slogdet({0})",
    "det": "torch.linalg.det({0})",
    "cholesky": "torch.linalg.cholesky({0})",
    "triangular_solve": _triangular_solve,
    "sort": _sort,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling,
    "reduce_window_max": _pooling,
    "idiom": lambda op: op.params["code"],
}

#: For counters, indices and flags, which eager code keeps as Python's own numbers.
NUMBERS: dict[str, Spelling] = {
    **_OPERATORS,
    "neg": "-{0}",
    "not": lambda op: "not {0}" if op.result.dtype == bool else "~{0}",
    "max": "max({all})",
    "min": "min({all})",
    "abs": "abs({0})",
    "quotient": "int({0} / {1})",
    "rem": "int(math.fmod({all}))",
    "select": "{1} if {0} else {2}",
    "convert": lambda op: "bool({0})" if op.result.dtype == bool else "int({0})",
}


def spelled(op: Op, operands: Sequence[str], table: dict[str, Spelling]) -> str:
    if (spelling := table.get(op.kind)) is None:
        raise _unspelled(op)
    text = spelling if isinstance(spelling, str) else spelling(op)
    known = {"all": ", ".join(operands), "shape": op.results[0].shape, **op.params}
    return text.format(*operands, **known)


def as_idiom(b: Builder, op: Op) -> list[Value] | None:
    """A few operations that a user would write as one, since each costs microseconds."""

    def idiom(code: str, *args: Value, **params: Any) -> list[Value]:
        own = {"code": code, **params}
        return b.append(Op(kind="idiom", args=list(args), results=[op.result.fresh()], params=own))

    if op.kind == "reshape" and (part := op.args[0].made_by("slice")):
        ones = [k for k, n in enumerate(part.result.shape) if n == 1]
        if tuple(n for n in part.result.shape if n != 1) == op.result.shape:
            is_row = op.result.shape == part.args[0].shape[1:] and ones == [0]
            row = part.params["starts"][0] if is_row else None
            return idiom(_subscript(part, ones), *part.args, row=row)
    if op.kind == "concat":
        axis, shape = op.params["axis"], op.result.shape
        parts = [_unreshaped(x, shape[:axis] + shape[axis + 1 :]) for x in op.args]
        if all(x.shape == shape[:axis] + shape[axis + 1 :] for x in parts):
            return idiom(f"torch.stack([{{all}}], {axis})", *parts)
        if (shift := _shift(op)) is not None:
            return idiom(f"{{0}}.roll({shift[1]}, {axis})", shift[0])
    if is_elementwise(op) and len(op.args) > 1:
        # PyTorch broadcasts over first axes that are missing.
        args = [_unreshaped(x, x.shape[_leading_ones(x) :]) for x in op.args]
        if args != op.args and max(len(x.shape) for x in args) == len(op.result.shape):
            return idiom(spelled(op, [f"{{{k}}}" for k in range(len(args))], TENSORS), *args)
    return None


def _leading_ones(x: Value) -> int:
    return next((k for k, n in enumerate(x.shape) if n != 1), len(x.shape))


def _unreshaped(x: Value, shape: Sequence[int]) -> Value:
    op = x.made_by("reshape")
    return op.args[0] if op and op.args[0].shape == shape else x


def _shift(op: Op) -> tuple[Value, int] | None:
    """The array and the shift, if a concatenation is a roll."""
    parts, axis = [own for x in op.args if (own := x.made_by("slice"))], op.params["axis"]
    if len(parts) == len(op.args) == 2 and (x := parts[0].args[0]) is parts[1].args[0]:
        last, first = (spans_of(part.params)[axis] for part in parts)
        if x.shape == op.result.shape and [*first, *last] == list(range(x.shape[axis])):
            return x, len(last)
    return None
