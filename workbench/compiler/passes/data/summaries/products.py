"""The code for a sum of products of affine forms, on the rows of a triangular factor."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby

import numpy as np

from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import Value
from workbench.compiler.passes.data.summaries.affine import Block, Form
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.design import Design
from workbench.compiler.passes.data.summaries.elements import Applied, Pick, Term
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.parts import Paired
from workbench.compiler.passes.data.summaries.triangular import Layer
from workbench.compiler.passes.data.summaries.writing import DOUBLE, Writer

#: A statistic that is further from 1 would be parted from factors that bring it back into range.
_FARTHEST = 1e100


def as_constant(numbers: Array, name: str = "R") -> Value:
    largest = abs(numbers).max()
    if largest and not 1 / _FARTHEST <= largest <= _FARTHEST:
        raise Declined("a statistic of its data is not finite, or is near the limits of float64")
    kept = constant(np.ascontiguousarray(numbers, float))
    return constant(kept.const, name=name) if kept.size > 1 and uniform(kept) is None else kept


def products_of(code: Writer, part: Paired) -> Iterator[tuple[Value, Array]]:
    """For each layer, the sum in each of its cells, and a row of the data for each."""
    design, b = Design(code.equality, part), code.b
    for layer in design.layers:
        writer = _Forms(code, design, layer)
        left, right = map(writer.form, part.forms, part.steps)
        if left and right:
            terms = (
                b.emit("integer_pow", left, y=2) if left is right else b.emit("mul", left, right)
            )
            total = b.emit("sum", b.broadcast(terms, writer.shape), axes=(0,))
            signs = np.where(part.summed.weights[layer.rows] < 0, -1, 1)
            yield b.emit("mul", constant(signs, DOUBLE), total), layer.rows


class _Forms:
    """Its values are by new row and by cell. None stands for zero."""

    def __init__(self, code: Writer, design: Design, layer: Layer) -> None:
        self.code, self.b, self.design, self.layer = code, code.b, design, layer
        self.shape = len(layer.columns[0]), len(layer.rows)

    def form(self, form: Form, steps: Sequence[Applied]) -> Value | None:
        blocks = list(filter(None, map(self._block, form)))
        return self._through(steps, self._total(blocks)) if blocks else None

    def _total(self, terms: Sequence[Value]) -> Value:
        return reduce(partial(self.b.emit, "add"), terms)

    def _through(self, steps: Sequence[Applied], x: Value) -> Value:
        for step in steps:
            x = self.code.built(step.of(self.layer.rows[None]), x)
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
        return self._through(block.steps, self._sum(shared, own, offsets))

    def _sum(self, shared: list[int], own: list[int], offsets: list[int]) -> Value:
        b, columns, terms = self.b, self.layer.columns, []
        if shared:
            matrix = as_constant(self._matrix(shared).reshape(math.prod(self.shape), -1))
            dims = ((1,), (0,)), ((), ())
            product = b.emit("dot", matrix, self._vector(shared), dims=dims, exact=True)
            terms.append(b.reshape(product, self.shape))
        terms += [b.emit("mul", as_constant(columns[k]), self._by_cell(k)) for k in own]
        return self._total([*terms, *(as_constant(columns[k]) for k in offsets)])

    def _matrix(self, addends: list[int]) -> Array:
        return np.concatenate([self.layer.columns[k].reshape(*self.shape, -1) for k in addends], 2)

    def _slope(self, k: int) -> tuple[Term, Array, Array]:
        """With each row's group, and a row of each group."""
        slope, groups = self.design.slopes[k], self.design.columns[k].groups
        assert slope is not None and groups is not None
        return slope, groups.codes, groups.rows

    def _by_cell(self, k: int) -> Value:
        (slope, codes, _), rows = self._slope(k), self.layer.rows[None]
        value, origin = self.code.built(slope.of(rows)), self.design.origins.get(k)
        if origin is None:
            return value
        return self.b.emit("sub", value, as_constant(origin[codes[rows]]))

    def _vector(self, addends: list[int]) -> Value:
        """Their slopes in all their groups. Neighbours from one array are taken together."""
        b, runs = self.b, list[Term]()
        slopes = (slope.of(rows) for slope, _, rows in map(self._slope, addends))
        for value, run in groupby(slopes, lambda x: x.value if isinstance(x, Pick) else None):
            own = list(run)
            places = [pick.at for x in own for pick in x.picks()]
            runs += [Pick(value, np.concatenate(places))] if value else own
        parts = (b.broadcast(self.code.built(x), next(x.picks()).at.shape) for x in runs)
        vector, origins = b.emit("concat", *parts, axis=0), self.design.origins
        if addends[0] not in origins:
            return vector
        return b.emit("sub", vector, as_constant(np.concatenate([origins[k] for k in addends])))
