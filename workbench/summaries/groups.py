"""Grouping rows by columns of whole numbers."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.summaries.known import Array

_SMALLEST_SAMPLE = 2048


class Groups(NamedTuple):
    """Each row's group, numbered in the order of the columns; and a row of each group."""

    codes: Array
    rows: Array

    @property
    def number(self) -> int:
        return len(self.rows)

    def totals(self, weights: Array) -> Array:
        return np.bincount(self.codes, weights, self.number)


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


def grouped(columns: Iterable[Array], length: int) -> Groups:
    """The columns hold no negative number."""
    codes, bound = np.broadcast_to(np.intp(0), length), 1
    for column in columns:
        if not column.strides[0] or column.min() == (high := int(column.max())):
            continue
        if bound * (high + 1) > 4 * length and bound > 1:
            bound = int((codes := coded(codes)).max()) + 1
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
