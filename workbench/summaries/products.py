"""The code for a sum of products of affine forms, on the rows of a triangular factor."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby

import numpy as np

from workbench.ir.constants import constant, uniform
from workbench.ir.nodes import Value
from workbench.summaries.affine import Block, Form
from workbench.summaries.analysis import Analysis
from workbench.summaries.design import Design
from workbench.summaries.elements import Applied, Elements, Pick, Term
from workbench.summaries.known import Array, Declined
from workbench.summaries.parts import Paired
from workbench.summaries.triangular import Layer


def as_constant(numbers: Array, dtype: np.dtype[np.floating], name: str = "R") -> Value:
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(numbers, dtype)
    if not np.isfinite(rounded).all():
        raise Declined(f"a statistic of its data is not finite in {dtype}")
    kept = constant(rounded)
    kept.name = name if kept.size > 1 and uniform(kept) is None else None
    return kept


def products_of(analysis: Analysis, part: Paired) -> Iterator[tuple[Value, Array]]:
    """For each layer, the sum in each of its cells, and a row of the data for each."""
    design, b = Design(analysis, part), analysis.elements.b
    for layer in design.layers:
        writer = _Writer(analysis.elements, design, layer, part.dtype)
        left, right = map(writer.form, part.forms, part.steps)
        if left and right:
            terms = (
                b.emit("integer_pow", left, y=2) if left is right else b.emit("mul", left, right)
            )
            total = b.emit("sum", b.broadcast(terms, writer.shape), axes=(0,))
            signs = np.where(part.summed.weights[layer.rows] < 0, -1, 1)
            yield b.emit("mul", constant(signs, part.dtype), total), layer.rows


class _Writer:
    """Its values are by new row and by cell. None stands for zero."""

    def __init__(
        self, elements: Elements, design: Design, layer: Layer, dtype: np.dtype[np.floating]
    ) -> None:
        self.elements, self.b, self.design, self.layer = elements, elements.b, design, layer
        self.shape = len(layer.columns[0]), len(layer.rows)
        self.constant = partial(as_constant, dtype=dtype)

    def form(self, form: Form, steps: Sequence[Applied]) -> Value | None:
        blocks = list(filter(None, map(self._block, form)))
        return self._through(steps, self._total(blocks)) if blocks else None

    def _total(self, terms: Sequence[Value]) -> Value:
        return reduce(partial(self.b.emit, "add"), terms)

    def _through(self, steps: Sequence[Applied], x: Value) -> Value:
        for step in steps:
            x = self.elements.built(step.of(self.layer.rows[None]), x)
        return x

    def _block(self, block: Block) -> Value | None:
        shared, own, offsets = list[int](), list[int](), list[int]()
        for k in self.design.span(block):
            groups = self.design.columns[k].groups
            is_shared = groups and (self.layer.is_spread or groups.number == 1)
            if self.layer.columns[k].any():
                (shared if is_shared else own if groups else offsets).append(k)
        if not shared + own + offsets:
            return None
        way = self._in_64_bits if self.design.is_wide(block) and shared + own else self._plainly
        return self._through(block.steps, way(shared, own, offsets))

    def _plainly(self, shared: list[int], own: list[int], offsets: list[int]) -> Value:
        b, columns, terms = self.b, self.layer.columns, []
        if shared:
            matrix = self.constant(self._matrix(shared).reshape(math.prod(self.shape), -1))
            dims = ((1,), (0,)), ((), ())
            product = b.emit("dot", matrix, self._vector(shared), dims=dims, exact=True)
            terms.append(b.reshape(product, self.shape))
        terms += [b.emit("mul", self.constant(columns[k]), self._by_cell(k)) for k in own]
        return self._total([*terms, *(self.constant(columns[k]) for k in offsets)])

    def _in_64_bits(self, shared: list[int], own: list[int], offsets: list[int]) -> Value:
        b, cells = self.b, self.shape[1]
        matrix = self._matrix([*shared, *own, *offsets])
        high = self.constant(matrix)
        slopes = [self._vector(shared)] if shared else []
        slopes += [b.reshape(b.broadcast(self._by_cell(k), (1, cells)), (cells, 1)) for k in own]
        slopes += [constant([1], high.dtype)] * len(offsets)
        x = b.emit("concat", *(b.broadcast(x, (cells, x.shape[-1])) for x in slopes), axis=1)
        return b.emit("wide_dot", high, self.constant(matrix - high.const), x)

    def _matrix(self, addends: list[int]) -> Array:
        return np.concatenate([self.layer.columns[k].reshape(*self.shape, -1) for k in addends], 2)

    def _slope(self, k: int) -> tuple[Term, Array, Array]:
        """With each row's group, and a row of each group."""
        slope, groups = self.design.slopes[k], self.design.columns[k].groups
        assert slope is not None and groups is not None
        return slope, groups.codes, groups.rows

    def _by_cell(self, k: int) -> Value:
        (slope, codes, _), rows = self._slope(k), self.layer.rows[None]
        value, origin = self.elements.built(slope.of(rows)), self.design.origins.get(k)
        if origin is None:
            return value
        return self.b.emit("sub", value, self.constant(origin[codes[rows]]))

    def _vector(self, addends: list[int]) -> Value:
        """Their slopes in all their groups. Neighbours from one array are taken together."""
        b, runs = self.b, list[Term]()
        slopes = (slope.of(rows) for slope, _, rows in map(self._slope, addends))
        for value, run in groupby(slopes, lambda x: x.value if isinstance(x, Pick) else None):
            own = list(run)
            places = [pick.at for x in own for pick in x.picks()]
            runs += [Pick(value, np.concatenate(places))] if value else own
        parts = (b.broadcast(self.elements.built(x), next(x.picks()).at.shape) for x in runs)
        vector, origins = b.emit("concat", *parts, axis=0), self.design.origins
        if addends[0] not in origins:
            return vector
        return b.emit("sub", vector, self.constant(np.concatenate([origins[k] for k in addends])))
