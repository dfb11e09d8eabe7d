"""Running operations for every row of some arrays at once."""

from collections.abc import Sequence
from typing import Any

import jax

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.dataflow import cone, inputs_of, operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.ir.table import Rows, definition


class Batcher:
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
            for old, new in zip(op.results, self._batched(op), strict=True):
                self.stacked[old] = new
                if not self.b.fold_zeros:
                    new.adopt_name(old.name)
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

    def _batched(self, op: Op) -> list[Value]:
        if (batch := definition(op).batch) is None:
            return self._mapped(op)
        values = [self.stacked.get(x) or self._plain(x) for x in op.args]
        return [batch(self.b, op, Rows(self.count, values, [x in self.stacked for x in op.args]))]

    def _mapped(self, op: Op) -> list[Value]:
        """By JAX's own batching rule."""
        inputs = inputs_of([op])
        axes: Any = [0 if value in self.stacked else None for value in inputs]
        mapped = jax.vmap(as_function([op], inputs, op.results), axes)
        return trace_into(self.b, mapped, [self.stacked.get(x) or self._plain(x) for x in inputs])
