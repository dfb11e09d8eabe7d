"""The prior of the cost model: regression trees, stored as plain arrays.

`benchmarks/prior.py` trains them. They need only NumPy, and outlast any release of scikit-learn.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

PRIOR = Path(__file__).with_name("prior.npz")


class Forest(NamedTuple):
    """The nodes of all its trees are numbered together. A leaf is its own child."""

    names: np.ndarray
    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    #: For each node, the next if its feature is at most its threshold, and the next if not.
    children: np.ndarray
    values: np.ndarray

    def predict(self, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
        """The mean of the trees' values for each row."""
        table = encoded(rows, self.names.tolist())
        nodes, each = np.tile(self.roots, (len(rows), 1)), np.arange(len(rows))[:, None]
        while True:
            is_above = table[each, self.feature[nodes]] > self.threshold[nodes]
            following = self.children[nodes, is_above.astype(int)]
            if np.array_equal(following, nodes):
                return np.asarray(self.values[nodes].mean(1, dtype=float))
            nodes = following


def encoded(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> np.ndarray:
    """A feature that a row lacks is zero, and one that is not among `names` is left out."""
    columns, table = (
        {name: k for k, name in enumerate(names)},
        np.zeros((len(rows), len(names)), "f"),
    )
    for own, row in zip(table, rows, strict=True):
        for name in row.keys() & columns.keys():
            own[columns[name]] = row[name]
    return table


@cache
def prior() -> Forest:
    with np.load(PRIOR) as arrays:
        return Forest(**arrays)
