"""The time of each kernel: where a program's time goes, and each kernel's best partitions."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from workbench.compiler.backends.xla.events import Events
from workbench.compiler.backends.xla.hlo import Module
from workbench.compiler.passes.codegen.partitions import PARTITIONS, kernels_in
from workbench.tuning.problem import Built, Problem
from workbench.tuning.space import Settings, decision_of

_CALLS, _PROFILED_CALLS = 10, 3
#: A profile has an event for each run of a kernel.
_MOST_EVENTS = 5000
_MOST_CHOICES = 3
#: A kernel keeps XLA's choice unless another takes less than this share of its time.
_MARGIN = 0.9


def kernel_times(built: Built, calls: int = _CALLS) -> dict[str, float]:
    """The seconds of each kernel, by its name in the HLO."""
    names = [kernel.name for kernel in Module(built.hlo).kernels()]
    return defaultdict(float, Events.of(built.call, calls).times(names).seconds)


def profile_of(built: Built) -> dict[tuple[str, int], float]:
    """The share of the time in the kernels of each kind and size; or none, if they are too many."""
    kernels = Module(built.hlo).kernels()
    if (calls := min(_PROFILED_CALLS, _MOST_EVENTS // (1 + sum(x.runs for x in kernels)))) == 0:
        return {}
    times, found = defaultdict[str, float](float), defaultdict[tuple[str, int], float](float)
    # The user may have a profile of their own running.
    with suppress(RuntimeError):
        times |= kernel_times(built, calls)
    for kernel in kernels:
        found[kernel.kind, kernel.size] += times[kernel.name]
    return {key: took / sum(found.values()) for key, took in found.items() if took}


def best_partitions(problem: Problem, settings: Settings) -> Settings:
    """`settings`, with the number of parallel tasks at which each kernel is quickest.

    One run with every kernel split k ways measures them all.
    """
    others = {key: value for key, value in settings.items() if decision_of(key) != PARTITIONS.name}
    own = problem.build(others)
    sites = {key: site for key, site in own.sites.items() if decision_of(key) == PARTITIONS.name}
    counts = Counter(n for site in sites.values() for n in site.choices if n)
    times: dict[Any, dict[str, float]] = {}
    for count in (0, *(n for n, _ in counts.most_common(_MOST_CHOICES))):
        asked = {key: count for key, site in sites.items() if count in site.choices}
        by_name = kernel_times(problem.build(others | asked) if count else own)
        times[count] = defaultdict(float)
        for name, own_site, _ in kernels_in(own.hlo):
            times[count][f"{PARTITIONS.name}@{own_site}"] += by_name[name]
    for key, site in sites.items():
        count = min(times.keys() & site.choices, key=lambda count: times[count][key])
        if times[count][key] < _MARGIN * times[0][key]:
            others[key] = count
    return others
