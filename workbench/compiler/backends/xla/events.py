"""The time of each kernel, from XLA's profiler."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench import compat


class Times(NamedTuple):
    """For one call, by a kernel's name in the HLO."""

    seconds: dict[str, float]
    runs: dict[str, float]


class Events:
    """The events in a profile of so many calls."""

    @classmethod
    def of(cls, call: Callable[[], Any], calls: int) -> "Events":
        """It raises RuntimeError if another profile is being taken."""

        def run() -> None:
            for _ in range(calls):
                jax.block_until_ready(call())

        return cls(compat.profiled(run), calls)

    def __init__(self, profile: Any, calls: int) -> None:
        planes = list(profile.planes)
        # The host's events have the names of an accelerator's kernels too, and time their launches.
        events = sorted(_on_devices(planes)) or sorted(
            (event.start_ns, event.duration_ns, event.name)
            for plane in planes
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
        return bool(self._of(kernel))

    def _of(self, kernel: str) -> list[list[float]]:
        """In a CUDA graph, it is known only by its code, which has `_` for each `.` and `-`."""
        return self._spans.get(kernel) or self._spans.get(re.sub("[.-]", "_", kernel), [])

    def times(self, kernels: Iterable[str]) -> Times:
        """Of these, those that ran. Where several run at once, they share that time equally."""
        spans = {name: self._of(name) for name in kernels if name in self}
        edges = np.array([span for own in spans.values() for span in own], float).reshape(-1, 2)
        moments = np.unique(edges)
        started, ended = (np.searchsorted(np.sort(x), moments[:-1], "right") for x in edges.T)
        clock = np.cumsum([0, *np.diff(moments) / np.maximum(started - ended, 1)])
        took = {name: np.diff(clock[np.searchsorted(moments, own)]) for name, own in spans.items()}
        return Times(
            {name: float(own.sum()) / 1e9 / self._calls for name, own in took.items()},
            {name: len(own) / self._calls for name, own in took.items()},
        )


def _on_devices(planes: Iterable[Any]) -> Iterator[tuple[float, float, str]]:
    """The line of operations repeats a GPU's streams. A TPU's other lines are of larger parts."""
    for plane in (x for x in planes if re.match(r"/device:(GPU|TPU)", x.name)):
        lines = [x for x in plane.lines if x.name.startswith("Stream")]
        for line in lines or [x for x in plane.lines if x.name == "XLA Ops"]:
            yield from ((x.start_ns, x.duration_ns, _name(x)) for x in line.events)


def _name(event: Any) -> str:
    """A TPU's event has the text of its instruction, and a GPU's the name of its code."""
    name = str(dict(event.stats).get("hlo_op", event.name))
    if name.startswith("command_buffer"):
        return str(event.name)
    return name.partition(" = ")[0].removeprefix("%")
