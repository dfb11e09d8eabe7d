"""The time of each kernel: where a program's time goes, and each kernel's best partitions."""

import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from workbench.tuning.problem import Built, Problem
from workbench.tuning.space import Settings, decision_of
from workbench.xla.kernels import Module
from workbench.xla.partitions import PARTITIONS, kernels_in

_CALLS, _PROFILED_CALLS = 10, 3
#: A profile has an event for each run of a kernel.
_MOST_EVENTS = 5000
_MOST_CHOICES = 3
#: A kernel keeps XLA's choice unless another takes less than this share of its time.
_MARGIN = 0.9


def kernel_times(call: Callable[[], Any], calls: int = _CALLS) -> Counter[str]:
    """The microseconds of each kernel, by its name in the HLO."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            for _ in range(calls):
                jax.block_until_ready(call())
        (path,) = Path(folder).rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    times, started = Counter[str](), {}
    for event in sorted((e for e in events if "dur" in e), key=lambda event: event["ts"]):
        # A kernel that runs on other threads outlasts its own event, and then has one for its end.
        name = event["name"].removeprefix("end: ")
        if name == event["name"]:
            started[name] = event["ts"] + event["dur"]
            times[name] += event["dur"]
        elif name in started:
            times[name] += max(0, event["ts"] - started.pop(name))
    return times


def profile_of(built: Built) -> dict[tuple[str, int], float]:
    """The share of the time in the kernels of each kind and size; or none, if they are too many."""
    kernels = Module(built.hlo).kernels()
    if (calls := min(_PROFILED_CALLS, _MOST_EVENTS // (1 + sum(x.runs for x in kernels)))) == 0:
        return {}
    times, found = Counter[str](), Counter[tuple[str, int]]()
    # The user may have a profile of their own running.
    with suppress(RuntimeError):
        times = kernel_times(built.call, calls)
    for kernel in kernels:
        found[kernel.kind, kernel.size] += times[kernel.name]
    return {key: took / found.total() for key, took in found.items() if took}


def best_partitions(problem: Problem, settings: Settings) -> Settings:
    """`settings`, with the number of parallel tasks at which each kernel is quickest.

    One run with every kernel split k ways measures them all.
    """
    others = {key: value for key, value in settings.items() if decision_of(key) != PARTITIONS.name}
    own = problem.build(others)
    sites = {key: site for key, site in own.sites.items() if decision_of(key) == PARTITIONS.name}
    counts = Counter(n for site in sites.values() for n in site.choices if n)
    times: dict[Any, Counter[str]] = {}
    for count in (0, *(n for n, _ in counts.most_common(_MOST_CHOICES))):
        asked = {key: count for key, site in sites.items() if count in site.choices}
        by_name = kernel_times((problem.build(others | asked) if count else own).call)
        times[count] = Counter()
        for name, own_site, _ in kernels_in(own.hlo):
            times[count][f"{PARTITIONS.name}@{own_site}"] += by_name[name]
    for key, site in sites.items():
        count = min(times.keys() & site.choices, key=lambda count: times[count][key])
        if times[count][key] < _MARGIN * times[0][key]:
            others[key] = count
    return others
