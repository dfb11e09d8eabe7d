"""Running operations for every row of some arrays at once."""

from collections.abc import Sequence
from typing import Any

import jax

from workbench.frontend.jaxprs import trace_into
from workbench.ir.analysis import cone, inputs_of, operands
from workbench.ir.builder import Builder, Env
from workbench.ir.emit import as_function
from workbench.ir.nodes import Op, Value
from workbench.ir.ops import is_elementwise


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


class Spread:
    """Evaluates values of `ops` on demand, with `count` rows stacked along a new first axis.

    A value is given, or found, either in `stacked` or, if it is the same in every row, in `plain`.
    """

    def __init__(
        self, b: Builder, ops: Sequence[Op], count: int, stacked: Env, plain: Env | None = None
    ) -> None:
        self.b, self.ops, self.count = b, ops, count
        self.stacked, self.plain = dict(stacked), dict(plain or {})

    def evaluate(self, values: Sequence[Value]) -> None:
        outer = self.b.source
        for op in cone(self.ops, values, stop=self.stacked.keys() | self.plain.keys()):
            self.b.source = op.source or outer
            if not any(value in self.stacked for value in operands(op)):
                self.b.copy([op], self.plain)
                continue
            known = self._known(op)
            for old, new in zip(
                op.results, self._mapped(op) if known is None else [known], strict=True
            ):
                self.stacked[old] = new
                if new.name is None and not new.is_const and not self.b.fold_zeros:
                    new.name = old.name
        self.b.source = outer

    def rows(self, value: Value) -> Value:
        """`value` in every row."""
        self.evaluate([value])
        return self._rows(value)

    def same(self, value: Value) -> Value | None:
        """`value`, if it is the same in every row."""
        self.evaluate([value])
        return None if value in self.stacked else self._plain(value)

    def _plain(self, value: Value) -> Value:
        return self.plain.get(value, value)

    def _rows(self, value: Value) -> Value:
        return self.stacked.get(value) or self.b.broadcast(
            self._plain(value), (self.count, *value.shape)
        )

    def _aligned(self, value: Value, rank: int) -> Value:
        """An operand of an elementwise operation whose result had this rank."""
        if value in self.stacked:
            return self.b.reshape(self.stacked[value], (self.count, *(value.shape or (1,) * rank)))
        return self.b.reshape(self._plain(value), (1, *value.shape) if value.shape else ())

    def _known(self, op: Op) -> Value | None:
        b, count, params = self.b, self.count, op.params
        if is_elementwise(op):
            return b.emit(
                op.kind, *(self._aligned(arg, len(op.result.shape)) for arg in op.args), **params
            )
        match op.kind:
            case "reshape":
                return b.reshape(self.stacked[op.args[0]], (count, *op.result.shape))
            case "broadcast":
                return b.broadcast(
                    self._aligned(op.args[0], len(op.result.shape)), (count, *op.result.shape)
                )
            case "transpose":
                return b.emit(
                    op.kind, self.stacked[op.args[0]], axes=(0, *_shifted(params["axes"]))
                )
            case "reverse" | "sum" | "prod" | "amax" | "amin" | "any" | "all":
                return b.emit(op.kind, self.stacked[op.args[0]], axes=_shifted(params["axes"]))
            case "slice":
                first = {"starts": 0, "limits": count, "strides": 1}
                return b.emit(
                    op.kind,
                    self.stacked[op.args[0]],
                    **{k: (first[k], *v) for k, v in params.items()},
                )
            case "concat":
                return b.emit(op.kind, *map(self._rows, op.args), axis=params["axis"] + 1)
            case "dot":
                return self._dot(op)
        return None

    def _dot(self, op: Op) -> Value:
        """A product of vectors becomes one of matrices, which an accelerator would round harder."""
        left, right = (arg in self.stacked for arg in op.args)
        summed, batch = (
            (_shifted(a) if left else a, _shifted(b) if right else b) for a, b in op.params["dims"]
        )
        if left and right:
            position, batch = 0, ((0, *batch[0]), (0, *batch[1]))
        else:
            position = len(batch[0]) if left else len(op.args[0].shape) - len(summed[0])
        args = (self.stacked.get(arg) or self._plain(arg) for arg in op.args)
        return self.b.move_axis(
            self.b.emit("dot", *args, dims=(summed, batch), exact=True), position, 0
        )

    def _mapped(self, op: Op) -> list[Value]:
        """For the rest, JAX's own batching rule."""
        inputs = inputs_of([op])
        axes: Any = [0 if value in self.stacked else None for value in inputs]
        mapped = jax.vmap(as_function([op], inputs, op.results), axes)
        return trace_into(self.b, mapped, [self.stacked.get(x) or self._plain(x) for x in inputs])
