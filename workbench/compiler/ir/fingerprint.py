"""Digests of operations with their shapes. Names and source lines do not count.

Stored configs, logs and stores hold these, so what `_describe` says of an operation may not change.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from workbench import compat
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region, Value, kind_of

#: The first release kept these opaque, and so left their parameters out.
_ONCE_OPAQUE = frozenset(
    """acos acosh asin asinh atan2 atanh bessel_i0e bessel_i1e clamp erf_inv exp2 igamma igammac
    one_minus_square polygamma round""".split()
)


def program_fingerprints(body: Region) -> tuple[str, ...]:
    """The fingerprint of a program; and, if that differs, the one that the first release gave it.

    That one left out the parameters of opaque operations, such as the axis of a `cumsum`.
    """
    whole = [Op(kind="program", args=[], results=[], regions=[body])]
    lines = list(_describe(whole, {}))
    params = [
        _text_of(op.params)
        for op in body.walk()
        if isinstance(op, Opaque) or (op.kind in _ONCE_OPAQUE and op.params)
    ]
    return tuple(dict.fromkeys(_digest("program", x, 8) for x in ([*lines, *params], lines)))


def structural_digest(prefix: str, ops: Sequence[Op], size: int) -> str:
    return _digest(prefix, list(_describe(ops, {})), size)


def dataflow_digest(region: Region) -> str:
    """It is the same for any order of the region's parameters, operations and results.

    Nothing stores this one.
    """
    names = {x: str(x.type) for x in region.params}

    def name(x: Value) -> str:
        return names.get(x) or f"{x.type}={x.const if foldable(x) and not x.shape else ''}"

    def results(own: Region, depth: int) -> list[str]:
        for op in own.ops:
            lines = [kind_of(op), _text_of(dict(op.params)), *map(name, op.args)]
            lines += [f"{op.length} {op.reverse}"] if isinstance(op, Loop) else []
            for inner in op.regions:
                names.update({x: f"{depth} {k} {x.type}" for k, x in enumerate(inner.params)})
                lines += results(inner, depth + 1)
            digest = _digest("", lines, 8)
            names.update({x: f"{digest} {k} {x.type}" for k, x in enumerate(op.results)})
        return list(map(name, own.results))

    return _digest("region", sorted(results(region, 0)), 8)


def _digest(prefix: str, lines: Sequence[str], size: int) -> str:
    digest = hashlib.blake2b("\n".join(lines).encode(), digest_size=size)
    return f"{prefix}-{digest.hexdigest()}"


def _describe(ops: Sequence[Op], numbers: dict[Value, int]) -> Iterator[str]:
    def name(value: Value) -> str:
        if foldable(value) and not value.shape:
            return f"{value.type}={value.const}"
        return f"{value.type}%{numbers.setdefault(value, len(numbers))}"

    for op in ops:
        what: Any = op.kind, sorted(op.params.items())
        if isinstance(op, Opaque) or op.kind in _ONCE_OPAQUE:
            what = getattr(op, "primitive", op.kind)
        elif op.kind == "any_member":
            what = "any", [("axes", tuple(range(len(op.args[0].shape))))]
        elif isinstance(op.params.get("exact"), str):
            # That release kept a product opaque if the program set its precision.
            what = "dot_general"
        iterations = (op.length, op.reverse) if isinstance(op, Loop) else ""
        yield f"{what}{iterations} {[name(value) for value in (*op.args, *op.results)]}"
        for region in op.regions:
            yield " ".join(map(name, region.params))
            yield from _describe(region.ops, numbers)
            yield " ".join(map(name, region.results))


def _text_of(param: Any) -> str:
    """A primitive's parameter, without what differs from one process to the next."""
    if isinstance(param, dict):
        return str([(key, _text_of(param[key])) for key in sorted(param)])
    if isinstance(param, tuple | list):
        return str(list(map(_text_of, param)))
    if (equations := compat.equations(param)) is not None:
        return str([(name, _text_of(params), flow) for name, params, flow in equations])
    if callable(param) and not isinstance(param, type):
        return type(param).__name__
    return re.sub(r" at [^\s>]+|0x[0-9a-f]+", "", str(param))
