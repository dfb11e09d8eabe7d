"""Few rows with the same inner products of columns as many: the triangular factor of a QR.

Reflections keep each column to within rounding. A Gram matrix would square the condition number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from workbench.compiler.passes.data.summaries.budget import Budget, Declined
from workbench.compiler.passes.data.summaries.groups import Groups
from workbench.compiler.passes.data.summaries.known import Array

#: Blocks of about this many numbers stay in the cache while they are factored.
_BLOCK = 2**15
#: The rows are gathered into matrices of about this many numbers at a time.
_SLAB = 2**20
#: With a column for each value of each slope, the multiplications that a row may cost.
_MOST_WORK = 200**2
#: And that all the rows may cost, which takes about half a second.
_MOST_WORK_IN_ALL = 2**32
_FEWEST_ROWS = 50_000
#: What is held for an entry of a factor, while it is fitted and compiled.
_BYTES_PER_ENTRY = 32
#: Reading a slope for a cell, and adding to its derivative, takes as long as this many products.
_INDEXING = 12


class Column(NamedTuple):
    """Its slope is the same in each of `groups`. An offset has none."""

    numbers: Array
    groups: Groups | None


class Layer(NamedTuple):
    """New rows, in cells. Those of a cell have the slopes of one of the old `rows`."""

    rows: Array
    #: For each column, an array by new row and cell. In a layer that `is_spread`, there is one
    #: cell, and the array is by new row and by the group of the column's slope.
    columns: list[Array]
    is_spread: bool = False


def _factor(matrices: Array) -> Array:
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def factors(matrix: Array, groups: Array, count: int) -> Array:
    """For each of `count` groups, the square factor of its rows. None of them is empty."""
    width = matrix.shape[1]
    sizes = np.bincount(groups, minlength=count)
    if count > 1:
        matrix = matrix[np.argsort(groups.astype(np.min_scalar_type(count)), kind="stable")]
    while True:
        height = max(2 * width, min(max(_BLOCK // width, 8 * width), -(-len(matrix) // count)))
        blocks = -(-sizes // height)
        gaps = np.cumsum(padding := blocks * height - sizes) - padding
        padded = np.zeros((blocks.sum() * height, width))
        padded[np.arange(len(matrix)) + np.repeat(gaps, sizes)] = matrix
        found = _factor(padded.reshape(-1, height, width))
        if len(found) == count:
            return found
        matrix, sizes = found.reshape(-1, width), blocks * width


def _of_cells(columns: Sequence[Array], scale: Array, cells: Groups) -> Array:
    """The factor of each cell. The whole matrix is never formed."""
    length, width, count = len(scale), len(columns), cells.number
    codes = cells.codes.astype(np.min_scalar_type(count))
    order = np.argsort(codes, kind="stable") if count > 1 else None
    found = np.zeros((count, width, width))
    for start in range(0, length, height := max(_SLAB // width, 8 * width)):
        span = slice(start, start + height)
        rows = span if order is None else order[span]
        matrix = (np.array([x[rows] for x in columns], float) * scale[rows]).T
        if not np.isfinite(matrix).all():
            raise Declined("some of its data are not finite")
        first, last = map(int, (own := codes[rows])[[0, -1]])
        new = factors(matrix, own - first, last + 1 - first)
        if start:
            # The first cell may have begun in the last slab.
            new[0] = _factor(np.concatenate([found[first], new[0]]))
        found[first : last + 1] = new
    return found


def _distinct(columns: Sequence[Array]) -> tuple[list[Array], list[tuple[int, float]]]:
    """Those that differ by more than a sign; and for each column, which it is, and its sign."""
    kept, links, alike = list[Array](), list[tuple[int, float]](), dict[bytes, list[int]]()
    for column in columns:
        earlier = alike.setdefault(
            abs(column[:: len(column) // 64 + 1].astype(float)).tobytes(), []
        )
        choices = ((k, sign) for k in earlier for sign in (1.0, -1.0))
        link = next(((k, s) for k, s in choices if np.array_equal(kept[k], s * column)), None)
        if link is None:
            earlier.append(len(kept))
            kept.append(column)
        links.append(link or (len(kept) - 1, 1.0))
    return kept, links


def _varies(column: Column, outer: Groups) -> bool:
    """Whether its slope does, within one of the `outer` groups."""
    if column.groups is None or column.groups.number == 1:
        return False
    codes = column.groups.codes
    return not np.array_equal(codes[outer.rows][outer.codes], codes)


def compressed(
    columns: Sequence[Column], scale: Array, cells: Groups, outer: Groups, budget: Budget
) -> list[Layer]:
    """All slopes are fixed in a cell. Rows of different `outer` groups are never mixed.

    The columns whose slopes vary come first. So in each cell, only the first few new rows have
    those, and the others can be merged with other cells'. Offsets come last, so that the last row
    holds what no slopes can cancel.
    """
    varies = [_varies(x, outer) for x in columns]
    order = sorted(range(len(columns)), key=lambda k: (not varies[k], not columns[k].groups))
    kept, found = _distinct([columns[k].numbers for k in order])
    links = dict(zip(order, found, strict=True))
    top = len({links[k][0] for k, flag in enumerate(varies) if flag})
    length, width = len(scale), len(kept)
    if cells.number * width > length:
        raise Declined("too few of its rows share their slopes")
    budget.afford(_BYTES_PER_ENTRY * cells.number * width * len(columns))

    def layer(rows: Array, stacked: Array) -> Layer:
        own = (links[k] for k in range(len(columns)))
        return Layer(rows, [sign * stacked[:, :, k].T for k, sign in own])

    upper = _of_cells(kept, scale, cells)
    layers = [layer(cells.rows, upper[:, :top])] * bool(top)
    if top < width:
        lower = upper[:, top:, top:]
        if top:
            owners = np.repeat(outer.codes[cells.rows], width - top)
            lower = factors(lower.reshape(-1, width - top), owners, outer.number)
        layers.append(layer(outer.rows, np.pad(lower, ((0, 0), (0, 0), (top, 0)))))
    spread = sum(x.groups.number if x.groups else 1 for x in columns)
    rows = layers[0].columns[0].size
    is_affordable = spread**2 * rows <= min(
        _MOST_WORK * max(length, _FEWEST_ROWS), _MOST_WORK_IN_ALL
    )
    products = _INDEXING * sum(varies) * len(layers[0].rows) + rows * width
    if outer.number == 1 and top and is_affordable and spread**2 < products:
        return [_spread(columns, layers)]
    return layers


def as_matrices(columns: Sequence[Column], layers: Sequence[Layer]) -> list[scipy.sparse.csc_array]:
    """For each column, a matrix over all the new rows that takes the values of its slope."""

    def matrix(layer: Layer, k: int) -> scipy.sparse.csc_array:
        numbers, groups = layer.columns[k], columns[k].groups
        if layer.is_spread or groups is None:
            return scipy.sparse.csc_array(numbers if layer.is_spread else numbers.reshape(-1, 1))
        codes = np.broadcast_to(groups.codes[layer.rows], numbers.shape).ravel()
        entries = numbers.ravel(), (np.arange(numbers.size), codes)
        return scipy.sparse.csc_array(entries, (numbers.size, groups.number))

    return [scipy.sparse.vstack([matrix(x, k) for x in layers], "csc") for k in range(len(columns))]


def _spread(columns: Sequence[Column], layers: Sequence[Layer]) -> Layer:
    """One factor for slopes that cross, such as a region's and an age's."""
    matrices = as_matrices(columns, layers)
    order = sorted(range(len(columns)), key=lambda k: not columns[k].groups)
    whole = scipy.sparse.hstack([matrices[k] for k in order], "csr")
    length, width = whole.shape
    factor = np.zeros((width, width))
    for start in range(0, length, height := max(16 * width, _BLOCK // width)):
        rows = whole[start : start + height].toarray()
        factor = _factor(np.concatenate([factor, rows]))
    edges = np.cumsum([matrices[k].shape[1] for k in order[:-1]])
    own = dict(zip(order, np.split(factor, edges, axis=1), strict=True))
    return Layer(layers[0].rows[:1], [own[k] for k in range(len(columns))], is_spread=True)
