"""Writing one operation or constant as a Python expression."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.compiler.ir.builder import spans_of
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.ir.table import TABLE

ATOM = 9


class Code(NamedTuple):
    text: str
    precedence: int = ATOM

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def literal(data: Any) -> str:
    """A number, or nested lists of numbers, exactly."""
    if np.ndim(data):
        return f"[{', '.join(map(literal, data))}]"
    text = str(data)
    if data.dtype == np.float32 and np.float32(float(text)) != data:
        text = repr(float(data))
    return text.replace("inf", "np.inf").replace("nan", "np.nan")


def typed_literal(value: Value) -> str:
    if value.size > 1 and (number := uniform(value)) is not None:
        return f"np.full({value.shape}, {literal(number)}, '{value.dtype}')"
    if value.shape:
        shaped = "" if value.size else f".reshape({value.shape})"
        return f"np.array({literal(value.const)}, '{value.dtype}'){shaped}"
    return f"np.{value.dtype}({literal(value.const[()])})"


def expression(op: Op, code_of: Callable[[Value], Code]) -> Code:
    """The code for an operation of the table, given that of its operands."""
    args = [_python_number(op, arg) or code_of(arg) for arg in op.args]
    entry = TABLE[op.kind]
    assert entry.code is not None
    if level := entry.precedence:
        # Python chains comparisons and groups powers from the right. All else groups leftwards.
        left = level + 1 if level in (1, 7, 8) else level
        texts = [args[0].at_least(left), *(arg.at_least(level + 1) for arg in args[1:])]
        return Code(entry.code.format(*texts, **op.params), level)
    if op.kind == "slice" and set(op.params["strides"]) == {1}:
        return indexed(args[0], op, ())
    if op.kind == "dot":
        return _dot(op, *args)
    texts = [arg.text for arg in args]
    lists = {
        "all": ", ".join(texts),
        "after_1": ", ".join(texts[1:]),
        "after_2": ", ".join(texts[2:]),
    }
    if op.kind == "sum" and op.result.type.is_float:
        return Code(
            f"jnp.sum({texts[0]}, {op.params['axes']})"
            if op.result.shape
            else f"jnp.sum({texts[0]})"
        )
    return Code(entry.code.format(*texts, **lists, **op.params))


def dropped_axes(reshape: Op) -> tuple[int, ...]:
    """The axes that `reshape` drops from a slice, if the two can be written as x[i]."""
    (operand,) = reshape.args
    op = operand.made_by("slice")
    if op is None or set(op.params["strides"]) != {1}:
        return ()
    dropped = tuple(axis for axis, n in enumerate(operand.shape) if n == 1)
    return dropped if tuple(n for n in operand.shape if n != 1) == reshape.result.shape else ()


def indexed(array: Code, op: Op, dropped: Sequence[int]) -> Code:
    items = []
    for axis, (span, n) in enumerate(zip(spans_of(op.params), op.args[0].shape, strict=True)):
        bounds = f"{span.start or ''}:{span.stop if span.stop < n else ''}"
        items.append(str(span.start) if axis in dropped else bounds)
    while len(items) > 1 and items[-1] == ":":
        items.pop()
    return Code(f"{array.at_least(ATOM)}[{', '.join(items)}]")


def _precedence(kind: str) -> int:
    return TABLE[kind].precedence or ATOM


def _python_number(op: Op, arg: Value) -> Code | None:
    """A bare number takes the dtype of the array beside it, so it needs one."""
    if not TABLE[op.kind].takes_numbers or not foldable(arg) or arg.shape:
        return None
    beside = op.args[1:] if TABLE[op.kind].is_flagged else op.args
    if arg.dtype.kind == "u" or all(other.is_const for other in beside):
        return None
    text = literal(arg.const[()])
    return Code(text, _precedence("neg") if text.startswith("-") else ATOM)


def _dot(op: Op, left: Code, right: Code) -> Code:
    a, b = op.args
    dims = op.params["dims"]
    if exact := op.params["exact"]:
        precision = "highest" if exact is True else exact
        return Code(f"lax.dot_general({left.text}, {right.text}, {dims}, {precision!r})")
    if dims == (((len(a.shape) - 1,), (0,)), ((), ())) and len(b.shape) <= 2:
        level = _precedence("mul")
        return Code(f"{left.at_least(level)} @ {right.at_least(level + 1)}", level)
    return Code(f"lax.dot_general({left.text}, {right.text}, {dims})")
