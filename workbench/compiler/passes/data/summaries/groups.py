"""Grouping rows by columns of whole numbers."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from workbench.compiler.passes.data.summaries import places
from workbench.compiler.passes.data.summaries.known import Array

_SMALLEST_SAMPLE = 2048
_CHUNK = 2**18
_FEWEST_STEP = 8


class Groups(NamedTuple):
    """Each row's group, numbered in the order of the columns; and a row of each group."""

    codes: Array
    rows: Array

    @property
    def number(self) -> int:
        return len(self.rows)

    def rounded_up(self) -> "Groups":
        """With some rows in groups of their own, so that like data give the same number."""
        step = max(_FEWEST_STEP, 1 << max(self.number.bit_length() - 2, 0))
        if self.number == 1 or not (count := -self.number % step):
            return self
        first = np.arange(min(len(self.codes), self.number + count))
        rows = first[self.rows[self.codes[first]] != first][:count]
        codes = self.codes.copy()
        codes[rows] = self.number + np.arange(len(rows))
        return Groups(codes, np.concatenate([self.rows, rows]))

    def totals(self, weights: Array) -> Array:
        """Each is rounded about once, since the leading bits of the weights add up exactly."""
        if not weights.strides[0]:
            counts: Array = weights[0] * np.bincount(self.codes, minlength=self.number)
            return counts
        added = partial(np.bincount, self.codes, minlength=self.number)
        bound = places.at_rows(4 * added(abs(weights)), self.codes)
        leading = weights + bound - bound
        totals: Array = added(leading) + added(weights - leading)
        return totals


def coded(numbers: Array) -> Array:
    """The rank of each among those that differ. Floats are equal if their bits are."""
    if numbers.dtype.kind in "fb":
        numbers = numbers.view(f"i{numbers.itemsize}")
    low, high = int(numbers.min()), int(numbers.max())
    if high - low > 4 * numbers.size or high >= 2**63:
        return np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)
    offsets = numbers.astype(np.intp, copy=False) - low
    is_used = np.zeros(high - low + 1, bool)
    is_used[offsets] = True
    ranks: Array = (np.cumsum(is_used) - 1)[offsets]
    return ranks


def coded_few(numbers: Array) -> Array:
    """The same where few differ, in the smallest type and with no other large array."""
    flat = (numbers.view(f"i{numbers.itemsize}") if numbers.dtype.kind in "fb" else numbers).ravel()
    spans = [slice(start, start + _CHUNK) for start in range(0, flat.size, _CHUNK)]
    values = np.unique(np.concatenate([_distinct(flat[span]) for span in spans]))
    codes = np.empty(flat.size, np.min_scalar_type(len(values)))
    for span in spans:
        codes[span] = np.searchsorted(values, flat[span])
    return codes.reshape(numbers.shape)


def _distinct(numbers: Array) -> Array:
    ordered = np.sort(numbers)
    found: Array = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return found


def grouped(columns: Iterable[Array], length: int) -> Groups:
    """The columns hold no negative number."""
    codes, bound = np.broadcast_to(np.intp(0), length), 1
    for column in columns:
        if not column.strides[0] or column.min() == (high := int(column.max())):
            continue
        if bound * (high + 1) > 4 * length and bound > 1:
            bound = int((codes := coded(codes)).max()) + 1
            if bound == length:
                break
        codes, bound = codes * (high + 1) + column, bound * (high + 1)
    if bound == 1:
        return Groups(codes, np.zeros(1, np.intp))
    codes = coded(codes)
    rows = np.empty(codes.max() + 1, np.intp)
    rows[codes] = np.arange(length)
    return Groups(codes, rows)


@lru_cache(maxsize=8)
def sample(length: int) -> Array:
    """Enough rows that, if a quarter as many as `length` differ, a hundred pairs are equal."""
    size = min(length, max(_SMALLEST_SAMPLE, 8 * math.isqrt(length)))
    return np.sort(np.random.default_rng(0).choice(length, size, replace=False))


def likely_groups(sampled: Sequence[Array], length: int) -> float:
    """How many groups there are, from the `sample` of each column, by Chao's estimate."""
    size = len(sample(length))
    counts = np.bincount(grouped(sampled, size).codes)
    unseen = np.sum(counts == 1) ** 2 / (2 * np.sum(counts == 2) + 1) * (size < length)
    return min(length, len(counts) + float(unseen))
