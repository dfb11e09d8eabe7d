"""The rows that stand for all those of a product of affine forms, and how they keep their digits.

The program rounds each row apart, so its errors average out. A summary has few rows, and no such
luck. A float32 sum is computed in float64, which has digits to spare. A float64 sum measures each
slope from an origin near the least-squares fit.
"""

import math

import numpy as np
import scipy.linalg

from workbench.compiler.passes.data.summaries import fitting, places, triangular
from workbench.compiler.passes.data.summaries.affine import Block
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.groups import grouped
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.parts import Paired
from workbench.compiler.passes.data.summaries.triangular import Column

#: What an origin leaves may multiply the error by this much, or keep it under that share of the
#: gradient's own spread at the fit.
_MOST_CANCELLATION, _NEGLIGIBLE = 16, 1e-10


class Design:
    """The addends of both forms are numbered. `slopes` and `columns` have an item for each."""

    def __init__(self, equality: Equality, part: Paired) -> None:
        weights, steps, outputs, _ = part.summed
        self._part, self._forms = part, list({id(form): form for form in part.forms}.values())
        blocks = [block for form in self._forms for block in form]
        addends = [x for block in blocks for x in block.addends]
        numbers = iter(range(len(addends)))
        self._spans = {id(block): [next(numbers) for _ in block.addends] for block in blocks}
        length, self._budget = len(weights), equality.elements.known.budget
        self.slopes = [x.slope for x in addends]
        self.columns = [
            Column(x.column, x.slope and equality.groups([x.slope], length)) for x in addends
        ]
        outside = [*steps, *part.steps[0], *part.steps[1], *(x for y in blocks for x in y.steps)]
        self._outer = equality.groups(
            outside, length, outputs, places.mapped(lambda x: x < 0, weights)
        )
        keys = (x.groups.codes for x in self.columns if x.groups)
        self._cells = grouped([self._outer.codes, *keys], length)
        #: By addend, its slope's origin in each of its groups.
        self.origins: dict[int, Array] = {}
        self._compress()
        if part.dtype == np.float64:
            self._keep_digits(blocks)

    def span(self, block: Block) -> list[int]:
        """The numbers of its addends."""
        return self._spans[id(block)]

    def _compress(self) -> None:
        scale = places.mapped(lambda x: np.sqrt(abs(x)), self._part.summed.weights)
        self.layers = triangular.compressed(
            self.columns, scale, self._cells, self._outer, self._budget
        )
        if self._part.dtype == np.float64:
            self._matrices = triangular.as_matrices(self.columns, self.layers)

    def _offset(self, k: int) -> Array:
        offset: Array = self._matrices[k].toarray().ravel()
        return offset

    def _keep_digits(self, blocks: list[Block]) -> None:
        dtype, sizes = self._part.dtype, {}
        for block in blocks:
            sloped = [k for k in self.span(block) if self.slopes[k]]
            matrices = [self._matrices[k] for k in sloped]
            for own in set(self.span(block)) - set(sloped):
                sizes[own] = scipy.linalg.norm(offset := self._offset(own))
                self._centre(own, sloped, fitting.origins(matrices, offset))
        if self.origins:
            self._compress()
        epsilon, length = float(np.finfo(dtype).eps), len(self._cells.codes)
        most = max(_MOST_CANCELLATION, _NEGLIGIBLE / epsilon / math.sqrt(length))
        for form in self._forms:
            span = [k for block in form for k in self.span(block)]
            for own in sizes.keys() & span:
                offset = self._offset(own)
                left = fitting.residual([self._matrices[k] for k in span if k != own], offset)
                least = max(scipy.linalg.norm(left), epsilon * sizes[own])
                if scipy.linalg.norm(offset) > most * least:
                    raise Declined(f"its differences would lose digits in {dtype}")

    def _centre(self, offset: int, sloped: list[int], origins: list[Array] | None) -> None:
        """The offset becomes the residual at the origins, taken row by row from the data."""
        for k, origin in zip(sloped, origins, strict=True) if origins else ():
            numbers, groups = self.columns[k]
            assert groups is not None
            shift = numbers * origin[groups.codes if groups.number > 1 else 0]
            self.origins[k] = origin
            self.columns[offset] = Column(self.columns[offset].numbers + shift, None)
