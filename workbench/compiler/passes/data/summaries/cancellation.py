"""Whether addends that a summary adds up apart can cancel within the rows.

The program rounds each row apart, so where they do, its errors average out or are none at all.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
import scipy.linalg
import scipy.sparse

from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.fitting import Matrix
from workbench.compiler.passes.data.summaries.groups import Groups
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.parts import Counted, Paired, Part

#: By the type of a sum, the least share of its addends' sizes at which its summary is used. In
#: float64 that leaves two thirds of the digits. A float32 sum is computed in float64, and its rows
#: are better only where their addends are equal to the last bit.
LEAST_LEFT = {np.dtype(np.float32): 2.0**-26, np.dtype(np.float64): 2.0**-14}
#: No check is needed if, whatever the parameters are, the rows keep this share of their addends.
_ALWAYS_LEFT = 2.0**-7
#: A column is in a span if no more of it is outside, as the rounding of float32 data may be.
_ROUNDING = 2.0**-20
#: With more columns than this, the check costs a call little, and is simply made.
_MOST_COLUMNS = 512
#: The test reads about this many rows.
_ROWS = 2**14


def may_cancel(equality: Equality, parts: Sequence[Part]) -> bool:
    """Each group of a part adds a column of weights to the rows, times a number that may be any.

    So they can cancel if a column is near the span of the others. One that is constant in its group
    is not asked, since the program rounds that addend alike in all the group's rows.
    """
    if len(parts) < 2:
        return False
    counted = [x for x in parts if isinstance(x, Counted)]
    if sum(x.size for x in counted) > _MOST_COLUMNS:
        return True
    sample = _Sample(equality, 1 + max(int(x.summed.rows.max()) for x in parts))
    constant, varying = list[Matrix](), list[Matrix]()
    for part in counted:
        if len(own := sample.of(part)):
            summed = part.summed.of(own)
            terms = [part.term.of(own), *summed.steps]
            equal = equality.groups(terms, len(own), summed.outputs)
            unlike = summed.weights != summed.weights[equal.rows][equal.codes]
            varies = np.bincount(equal.codes, unlike) > 0
            matrix = sample.spread(summed.weights, summed.rows, equal)
            constant.append(matrix[:, ~varies])
            varying.append(matrix[:, varies])
    if _dependent(varying, constant, _ALWAYS_LEFT):
        return True
    is_taken = np.zeros(len(sample.is_read), bool)
    for pair in (x for x in parts if isinstance(x, Paired)):
        rows = np.zeros_like(is_taken)
        rows[pair.summed.rows] = True
        is_shared = any(rows[x.indices].any() for x in varying)
        if is_taken[rows].any() or (is_shared and _cancels_square(sample, pair, varying, constant)):
            return True
        is_taken |= rows
    return False


class _Sample:
    """Some of the rows of a sum."""

    def __init__(self, equality: Equality, length: int) -> None:
        draws = np.random.default_rng(0).integers(0, max(length // _ROWS, 1), length, np.int32)
        self.equality, self.is_read = equality, draws == 0

    def of(self, part: Part) -> Array:
        return np.flatnonzero(self.is_read[part.summed.rows])

    def spread(self, weights: Array, rows: Array, equal: Groups) -> Matrix:
        """With a column for each group, scaled so that it can be squared."""
        sizes = np.bincount(equal.codes, abs(weights))
        entries = weights / np.where(sizes > 0, sizes, 1)[equal.codes], (rows, equal.codes)
        return scipy.sparse.csc_array(entries, (len(self.is_read), equal.number))


def _cancels_square(
    sample: _Sample, part: Paired, varying: list[Matrix], constant: list[Matrix]
) -> bool:
    """Whether the columns can cancel its products of data, as one that is linear cannot."""
    (form, other), own = part.forms, sample.of(part)
    if form is not other or not len(own):
        return bool(len(own))
    weights, steps, outputs, rows = part.summed.of(own)
    addends = [x for block in form for x in block.addends]
    inner = [*(x.slope for x in addends if x.slope), *(x for block in form for x in block.steps)]
    terms = [x.of(own) for x in (*inner, *part.steps[0], *part.steps[1])]
    cells = sample.equality.groups([*terms, *steps], len(own), outputs)
    if cells.number * len(addends) * (len(addends) + 3) > 2 * _MOST_COLUMNS:
        return True
    columns = [x.column[own].astype(float) for x in addends]
    products = [x * y for x, y in combinations_with_replacement(columns, 2)]
    linear, quadratic = (
        [sample.spread(weights * x, rows, cells) for x in each] for each in (columns, products)
    )
    harmless = _dependent(varying, [*constant, *linear], _ROUNDING)
    return _dependent(varying, [*constant, *linear, *quadratic], _ALWAYS_LEFT) > harmless


def _dependent(columns: list[Matrix], others: list[Matrix], share: float) -> int:
    """How many combinations of `columns` the `others` can cancel, to less than this share."""
    count: int = sum(x.shape[1] for x in columns)
    if not count:
        return 0
    whole = scipy.sparse.hstack([*columns, *others], "csc")
    gram = (whole.T @ whole).toarray()
    if not np.isfinite(gram).all():
        return count
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    gram /= np.outer(lengths, lengths)
    left, across = gram[:count, :count], gram[:count, count:]
    if across.size:
        left = left - across @ scipy.linalg.pinvh(gram[count:, count:], atol=1e-12) @ across.T
    return int(np.sum(scipy.linalg.eigvalsh(left) < share**2))
