"""The time of each kernel, from XLA's profiler."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench import compat


class Times(NamedTuple):
    """For one call, by a kernel's name in the HLO."""

    seconds: dict[str, float]
    runs: dict[str, float]


class Events:
    """A profile of some calls. It raises RuntimeError if another is being taken."""

    def __init__(self, call: Callable[[], Any], calls: int) -> None:
        def run() -> None:
            for _ in range(calls):
                jax.block_until_ready(call())

        events = sorted(
            (event.start_ns, event.duration_ns, _name(event) if is_device else event.name)
            for plane in compat.profiled(run).planes
            for is_device in [plane.name.startswith("/device")]
            for line in plane.lines
            for event in line.events
        )
        self._calls, self._spans = calls, dict[str, list[list[float]]]()
        for start, duration, label in events:
            # A kernel that runs on other threads outlasts its event, and then has one for its end.
            if (name := label.removeprefix("end: ")) == label:
                self._spans.setdefault(name, []).append([start, start + duration])
            elif own := self._spans.get(name):
                own[-1][1] = max(own[-1][1], start)

    def __contains__(self, kernel: str) -> bool:
        return kernel in self._spans

    def times(self, kernels: Iterable[str]) -> Times:
        """Of these, those that ran. Where several run at once, they share that time equally."""
        spans = {name: self._spans[name] for name in kernels if name in self}
        edges = np.array([span for own in spans.values() for span in own], float).reshape(-1, 2)
        moments = np.unique(edges)
        started, ended = (np.searchsorted(np.sort(x), moments[:-1], "right") for x in edges.T)
        clock = np.cumsum([0, *np.diff(moments) / np.maximum(started - ended, 1)])
        took = {name: np.diff(clock[np.searchsorted(moments, own)]) for name, own in spans.items()}
        return Times(
            {name: float(own.sum()) / 1e9 / self._calls for name, own in took.items()},
            {name: len(own) / self._calls for name, own in took.items()},
        )


def _name(event: Any) -> str:
    return str(dict(event.stats).get("hlo_op", event.name))
