"""Finding where a sequence repeats itself, in time close to linear."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_PERIODS_PER_WIDTH = 24


class Run(NamedTuple):
    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats


def runs(tokens: Sequence[Hashable], fewest: int) -> list[Run]:
    """Stretches that repeat at least `fewest` times: longest first, then by shortest period."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(token, len(numbers)) for token in tokens], np.int64)
    found = []
    for period in _likely_periods(codes, fewest):
        alike = np.concatenate([[False], codes[period:] == codes[:-period], [False]])
        for start, stop in np.flatnonzero(np.diff(alike)).reshape(-1, 2).tolist():
            if (repeats := (stop - start) // period + 1) >= fewest:
                found.append(Run(start, period, repeats))
    return sorted(found, key=lambda run: (-run.period * run.repeats, run.period, run.start))


def _likely_periods(codes: np.ndarray, fewest: int) -> set[int]:
    """The commonest distances between one stretch and its next occurrence, at doubling widths."""
    periods: set[int] = set()
    width = 1
    while width * fewest <= len(codes) + width:
        order = np.argsort(codes, kind="stable")
        distances = np.diff(order)[np.diff(codes[order]) == 0]
        common = Counter(distances.tolist()).most_common(_PERIODS_PER_WIDTH)
        periods.update(distance for distance, count in common if count >= fewest // 2)
        pairs = codes[:-width] * (codes.max() + 1) + codes[width:]
        codes, width = np.unique(pairs, return_inverse=True)[1], 2 * width
    return periods | {2 * period for period in periods}
