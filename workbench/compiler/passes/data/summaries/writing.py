"""Code that computes only chosen elements of values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import INDEX, Op, Opaque, Type, Value
from workbench.compiler.ir.table import Cost, definition
from workbench.compiler.passes.data.summaries import library, places
from workbench.compiler.passes.data.summaries.elements import Applied, Case, Pick, Term
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Array, ancestors

DOUBLE = np.dtype(np.float64)
#: A value with no data and no more elements is computed whole, if any of them is needed.
_SMALL = 4096
#: What is held for an element that the code computes: its place, and perhaps a constant.
_BYTES_PER_PLACE = 24
_SMOOTH = frozenset("add sub neg mul div integer_pow sqrt rsqrt select gate stop_gradient".split())


class Writer:
    """It appends to `b`, in the program's own types."""

    def __init__(self, equality: Equality, b: Builder) -> None:
        self.equality, self.elements, self.b = equality, equality.elements, b
        self._built: dict[Any, Value] = {}

    def built(self, term: Term, inner: Value | None = None) -> Value:
        """It broadcasts to the shape of its places. A step is applied to `inner`."""
        if isinstance(term, Applied):
            args = [self.built(x) if x else inner for x in term.args]
            return self._applied(term.op, [x for x in args if x])
        at = places.narrowed(term.at)
        key = term.value, (short := np.squeeze(at)).shape, short.tobytes()
        if key not in self._built:
            self.elements.known.budget.hold(_BYTES_PER_PLACE * short.size)
            found = self._computed(Pick(term.value, short))
            self._built[key] = self.b.broadcast(found, short.shape)
        return self.b.reshape(self._built[key], at.shape if at.size > 1 else ())

    def _applied(self, op: Op | str, args: list[Value]) -> Value:
        if isinstance(op, str):
            return self.b.emit(op, *args)
        if (function := self.elements.function_of(op)) is not None:
            return library.called(self.b, function, args)
        return self.b.emit(op.kind, *args, **op.params)

    def _computed(self, pick: Pick) -> Value:
        (x, at), elements = pick, self.elements
        if elements.is_known(pick):
            return self._read(constant(np.array(elements.numbers(pick))))
        has_data = elements.known.has_data(x)
        is_small = x.size <= _SMALL and not has_data and not x.made_by("broadcast")
        if (op := x.op) is None or is_small or x.size <= 2 * at.size:
            return self.taken(self._read(x), at)
        if (cases := elements.cases(Pick(x, at.ravel()))) is not None:
            return self._joined(cases, at)
        if elements.is_pointwise(op) or op.kind == "dot" or definition(op).combines:
            return self._from_operands(op, pick)
        return self.taken(self._read(x), at)

    def _read(self, x: Value) -> Value:
        """A value of the program, as the new code takes it."""
        return x

    def _from_operands(self, op: Op, pick: Pick) -> Value:
        if self.elements.is_pointwise(op):
            return self.built(Applied(op, self.elements.operands(pick)))
        self.elements.known.budget.afford(_BYTES_PER_PLACE * pick.at.size * places.width_of(op))
        reduced = [each.whole for each in places.terms_of(op, pick.at)]
        picks = list(map(Pick, op.args, reduced))
        terms = self.built(Applied("mul", picks) if op.kind == "dot" else picks[0])
        kind = "sum" if op.kind == "dot" else op.kind
        return self.b.emit(kind, self.b.broadcast(terms, reduced[0].shape), axes=(pick.at.ndim,))

    def _joined(self, cases: list[Case], at: Array) -> Value:
        if len(cases) == 1:
            return self.built(Pick(cases[0].pick.value, cases[0].pick.at.reshape(at.shape)))
        parts = (self.b.broadcast(self.built(pick), pick.at.shape) for _, pick in cases)
        order = np.argsort(np.concatenate([rows for rows, _ in cases if rows is not None]))
        return self.taken(self.b.emit("concat", *parts, axis=0), order.reshape(at.shape))

    def taken(self, x: Value, at: Array) -> Value:
        b = self.b
        flat = b.reshape(x, (x.size,))
        if at.size == 1:
            return b.reshape(b.row(flat, at.item()), at.shape)
        indices = constant(at.ravel(), INDEX)
        if self.elements.known.pads_tables:
            # A builder would turn runs of NumPy's indices into slices, which other data lack.
            indices = Value(indices.type, const=jax.device_put(indices.const))
        return b.reshape(b.emit("take", flat, indices, axis=0), at.shape)


class WideWriter(Writer):
    """It computes in float64, in a builder of its own, whatever the types of `total`'s terms are.

    What leads to a test, a kink or a rounding is computed in the program's own types, so that it
    falls on the same side.
    """

    def __init__(self, equality: Equality, total: Value) -> None:
        super().__init__(equality, Builder())
        self._narrow, self.b.source = Writer(equality, self.elements.b), self.elements.b.source
        ops = ancestors([total, *self.elements.equals])
        self._rounded = set(ancestors(x for op in ops if self._has_kink(op) for x in op.results))
        #: For each value that is so computed, where it is needed, and what stands for that.
        self._awaited = defaultdict[Value, list[tuple[Array, Value]]](list)

    def _has_kink(self, op: Op) -> bool:
        entry = definition(op)
        if isinstance(op, Opaque):
            return self.elements.is_pointwise(op) and not library.is_smooth(op)
        if op.kind == "convert":
            return not (op.result.type.is_float and op.result.dtype >= op.args[0].dtype)
        is_smooth = op.kind in _SMOOTH or entry.cost is Cost.TRANSCENDENTAL
        return bool(entry.passes_over) or (entry.elementwise and not is_smooth)

    def _read(self, x: Value) -> Value:
        return self.b.convert(x, DOUBLE) if x.type.is_float else x

    def _applied(self, op: Op | str, args: list[Value]) -> Value:
        if isinstance(op, Op) and op.kind == "convert":
            return self.b.convert(args[0], DOUBLE)
        return super()._applied(op, args)

    def _from_operands(self, op: Op, pick: Pick) -> Value:
        x, at = pick
        if not x.type.is_float:
            return self._narrow.built(pick)
        if op not in self._rounded or x.dtype == DOUBLE:
            return super()._from_operands(op, pick)
        stand_in = Value(Type(at.shape, DOUBLE), active=x.active)
        self._awaited[x].append((at, stand_in))
        return stand_in

    def finished(self, b: Builder, results: Sequence[Value]) -> list[Value]:
        """Append all the code to `b`.

        Each rounded element is read once, so that its cotangents are added before they are rounded.
        """
        env, reading = dict[Value, Value](), Writer(self.equality, b)
        for x, uses in self._awaited.items():
            whole = Pick(x, np.concatenate([at.ravel() for at, _ in uses]))
            equal = self.equality.table([whole], len(whole.at))
            table = self._narrow.built(whole.of(equal.rows))
            table, start = b.broadcast(b.convert(table, DOUBLE), equal.rows.shape), 0
            for at, stand_in in uses:
                codes = equal.codes[start : (start := start + at.size)]
                env[stand_in] = reading.taken(table, codes.reshape(at.shape))
        b.copy(self.b.ops, env)
        return [env.get(x, x) for x in results]
