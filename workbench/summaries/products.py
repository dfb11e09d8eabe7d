"""The code for a sum of products of affine forms, on the rows of a triangular factor."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import scipy.linalg

from workbench.ir.constants import constant
from workbench.ir.nodes import Value
from workbench.summaries import centring, triangular
from workbench.summaries.affine import Block
from workbench.summaries.analysis import Analysis
from workbench.summaries.elements import Applied, Pick, Term
from workbench.summaries.groups import grouped
from workbench.summaries.known import Array, Declined
from workbench.summaries.parts import Paired
from workbench.summaries.triangular import Column, Layer

#: What no origin removes may multiply the error by this much, or keep it under that share of the
#: gradient's own spread at the fit.
_MOST_CANCELLATION, _NEGLIGIBLE = 16, 1e-10


def as_constant(numbers: Array, dtype: np.dtype[np.floating]) -> Value:
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(numbers, dtype)
    if not np.isfinite(rounded).all():
        raise Declined(f"a statistic of its data is not finite in {dtype}")
    return constant(rounded)


class Products:
    """The addends of both forms are numbered, and `spans` has the numbers of each block's."""

    def __init__(self, analysis: Analysis, part: Paired) -> None:
        self.part, self.elements, self.b = part, analysis.elements, analysis.elements.b
        equality, (weights, steps, outputs) = analysis.equality, part.summed
        self.forms = list({id(form): form for form in part.forms}.values())
        blocks = [block for form in self.forms for block in form]
        addends = [x for block in blocks for x in block.addends]
        numbers = iter(range(len(addends)))
        self.spans = {id(block): [next(numbers) for _ in block.addends] for block in blocks}
        analysis.reserve(len(addends) * (length := len(weights)))
        self.slopes = [x.slope for x in addends]
        self.columns = [
            Column(x.column, x.slope and equality.groups([x.slope], length)) for x in addends
        ]
        self.signs = np.where(weights < 0, -1.0, 1.0)
        outside = [*steps, *part.steps[0], *part.steps[1], *(x for y in blocks for x in y.steps)]
        self.outer = equality.groups(outside, length, outputs, (weights < 0).astype(np.intp))
        keys = (x.groups.codes for x in self.columns if x.groups)
        self.cells = grouped([self.outer.codes, *keys], length)
        self.origins: dict[int, Array] = {}
        self.layers = self._centred(blocks)

    def _compressed(self) -> list[Layer]:
        scale = np.sqrt(abs(self.part.summed.weights))
        return triangular.compressed(self.columns, scale, self.cells, self.outer)

    def _offset_of(self, block: Block) -> int | None:
        return next((k for k in self.spans[id(block)] if self.slopes[k] is None), None)

    def _centred(self, blocks: Sequence[Block]) -> list[Layer]:
        layers, dtype = self._compressed(), self.part.dtype
        if len(layers[0].rows) == len(self.signs):
            raise Declined("too few of its rows share their slopes")
        matrices, sizes = triangular.as_matrices(self.columns, layers), {}
        for block in blocks:
            if (own := self._offset_of(block)) is None:
                continue
            offset, others = matrices[own].toarray().ravel(), self.spans[id(block)][:]
            others.remove(own)
            sizes[own] = scipy.linalg.norm(offset)
            found = centring.origins([matrices[k] for k in others], offset, dtype)
            for k, origin in zip(others, found, strict=True) if found else ():
                numbers, groups = self.columns[k]
                assert groups is not None
                shift = numbers * origin.astype(float)[groups.codes if groups.number > 1 else 0]
                self.origins[k] = origin
                self.columns[own] = Column(self.columns[own].numbers + shift, None)
        if self.origins:
            matrices = triangular.as_matrices(self.columns, layers := self._compressed())
        epsilon = float(np.finfo(dtype).eps)
        most = max(_MOST_CANCELLATION, _NEGLIGIBLE / epsilon / math.sqrt(len(self.signs)))
        for form in self.forms:
            span = [k for block in form for k in self.spans[id(block)]]
            for own in sizes.keys() & span:
                rest, offset = [matrices[k] for k in span if k != own], matrices[own].toarray()
                if centring.cancellation(rest, offset.ravel(), epsilon * sizes[own]) > most:
                    raise Declined(f"its differences would lose digits in {dtype}")
        return layers

    def totals(self) -> Iterator[tuple[Value, Array]]:
        """For each layer, the sum in each cell, and a row of the data for each."""
        b = self.b
        for layer in self.layers:
            height = len(layer.columns[0])
            sides = []
            for form, steps in zip(self.part.forms, self.part.steps, strict=True):
                blocks = [x for block in form if (x := self._block(block, layer))]
                for block in blocks[1:]:
                    blocks[0] = b.emit("add", blocks[0], block)
                sides += [self._through(steps, x, layer) for x in blocks[:1]]
            if len(sides) == 2:
                is_square = sides[0] is sides[1]
                terms = b.emit("integer_pow", sides[0], y=2) if is_square else b.emit("mul", *sides)
                total = b.emit("sum", b.broadcast(terms, (height, len(layer.rows))), axes=(0,))
                signs = constant(self.signs[layer.rows], self.part.dtype)
                yield b.emit("mul", signs, total), layer.rows

    def _through(self, steps: Sequence[Applied], x: Value, layer: Layer) -> Value:
        for step in steps:
            x = self.elements.built(step.of(layer.rows[None]), x)
        return x

    def _block(self, block: Block, layer: Layer) -> Value | None:
        """Its value by new row and cell; None if that is zero."""
        b, dtype, shape = self.b, self.part.dtype, (len(layer.columns[0]), len(layer.rows))
        terms, shared = [], []
        for k in self.spans[id(block)]:
            numbers, groups, slope = layer.columns[k], self.columns[k].groups, self.slopes[k]
            if not numbers.any():
                continue
            if groups is None or slope is None:
                terms.append(as_constant(numbers, dtype))
            elif layer.is_spread or groups.number == 1:
                shared.append((k, slope.of(groups.rows)))
            else:
                value = self.elements.built(slope.of(layer.rows[None]))
                if k in self.origins:
                    origin = self.origins[k][groups.codes[layer.rows[None]]]
                    value = b.emit("sub", value, as_constant(origin, dtype))
                terms.append(b.emit("mul", as_constant(numbers, dtype), value))
        if shared:
            vector = self._vector([slope for _, slope in shared])
            if self.origins.keys() & (own := [k for k, _ in shared]):
                origin = np.concatenate([self.origins[k] for k in own])
                vector = b.emit("sub", vector, as_constant(origin, dtype))
            matrix = np.hstack([layer.columns[k].reshape(math.prod(shape), -1) for k in own])
            dims = ((1,), (0,)), ((), ())
            product = b.emit("dot", as_constant(matrix, dtype), vector, dims=dims, exact=True)
            terms.insert(0, b.reshape(product, shape))
        for term in terms[1:]:
            terms[0] = b.emit("add", terms[0], term)
        return self._through(block.steps, terms[0], layer) if terms else None

    def _vector(self, slopes: Sequence[Term]) -> Value:
        """All their elements, in order. Neighbours from one array are taken together."""
        runs = list[Term]()
        for value, run in groupby(slopes, lambda x: x.value if isinstance(x, Pick) else None):
            own = list(run)
            places = [pick.at for x in own for pick in x.picks()]
            runs += [Pick(value, np.concatenate(places))] if value else own
        parts = [self.b.broadcast(self.elements.built(x), next(x.picks()).at.shape) for x in runs]
        return self.b.emit("concat", *parts, axis=0)
