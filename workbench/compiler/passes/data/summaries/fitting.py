"""Least-squares fits on the rows of a summary, which tell where its addends can cancel."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import lsmr, norm

from workbench.compiler.passes.data.summaries.known import Array

Matrix: TypeAlias = scipy.sparse.csc_array

#: A fit that leaves more of a column than this costs it too few digits to matter.
_WORTHWHILE = 1 / 4
#: At slopes of zero, an origin costs digits if its terms are far larger than the offset.
_LARGEST_TERMS = 64
_DAMPINGS = (1e-10, 1e-6, 1e-4, 1e-2)


def _fit(matrices: Sequence[Matrix], offset: Array, damping: float) -> tuple[list[Array], Array]:
    """Values of the slopes that nearly cancel `offset`, and what is left of it."""
    if not matrices or not (size := abs(offset).max()):
        return [np.zeros(x.shape[1]) for x in matrices], offset
    whole = scipy.sparse.hstack(matrices, "csc")
    largest = abs(whole).max(axis=0).toarray().ravel()
    scales = 1 / np.where(largest > 0, largest, 1)
    scales /= np.maximum(norm(whole * scales, axis=0), 1)
    limits = {"atol": 1e-15, "btol": 1e-15, "conlim": 0, "maxiter": 200}
    values = size * scales * lsmr((whole * scales).tocsr(), -offset / size, damping, **limits)[0]
    edges = list(accumulate(x.shape[1] for x in matrices[:-1]))
    return np.split(values, edges), offset + whole @ values


def _length(x: Array) -> float:
    return float(scipy.linalg.norm(x))


def origins(matrices: Sequence[Matrix], offset: Array) -> list[Array] | None:
    """For each slope, its origin in each group; or None if zero will do.

    The slopes that all rows share are fitted first, so that an intercept takes the mean.
    """
    shared = [k for k, x in enumerate(matrices) if x.shape[1] == 1]
    for damping in _DAMPINGS:
        first, rest = _fit([matrices[k] for k in shared], offset, damping)
        values, rest = _fit(matrices, rest, damping)
        for k, own in zip(shared, first, strict=True):
            values[k] += own
        if _length(rest) >= _WORTHWHILE * _length(offset):
            return None
        terms = (_length(x @ own) for x, own in zip(matrices, values, strict=True))
        if max(terms) <= _LARGEST_TERMS * _length(offset):
            return values
    return None


def residual(matrices: Sequence[Matrix], offset: Array) -> Array:
    return _fit(matrices, offset, _DAMPINGS[0])[1]
