"""The estimates beside measured times, and what the defaults lose against the best choice.

    python benchmarks/estimates.py [PROGRAM ...] [--small]

Each choice that was estimated and is not the default is made in turn, at all its sites. A line
gives what that should add to a call and what it does add, in microseconds. A program's regret is
its time by default over its time with the best one of these changes, which is timed again so that
luck in the first timing does not count.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench import Config
from workbench.api.subject import Subject
from workbench.compiler.rewrite.records import Chosen, Record
from workbench.diagnostics.timing import interleaved, paired_ratio
from workbench.gallery import BENCHMARKS, EXAMPLES


class Change(NamedTuple):
    name: str
    config: Config
    #: The seconds of the work that it bears on, as estimated: by default, and with it.
    before: float
    after: float


def changes(record: Record) -> Iterator[Change]:
    sites: dict[tuple[str, Any], list[Chosen]] = defaultdict(list)
    for chosen in record.decisions.values():
        for choice in chosen.estimates.keys() - {chosen.value}:
            sites[chosen.decision.name, choice].append(chosen)
    for (name, choice), own in sorted(sites.items(), key=str):
        yield Change(
            f"{name}={choice}",
            Config(decisions={f"{name}@{x.site}": choice for x in own}),
            sum(x.estimates[x.value] for x in own),
            sum(x.estimates[choice] for x in own),
        )


def regret(label: str, f: Callable[..., Any], args: tuple[Any, ...]) -> float:
    subject = Subject(f, args, 0)
    default = subject.compiled(Config())
    assert default.compilation is not None
    found = list(changes(default.compilation.record))
    calls = {change.name: subject.compiled(change.config).call for change in found}
    samples = interleaved({"default": default.call, **calls}, rounds=9, sample_s=0.01, budget_s=3)
    took = float(np.median(samples["default"]))
    ratios = {name: paired_ratio(samples[name], samples["default"]).median for name in calls}
    lost = 1.0
    if ratios and ratios[best := min(ratios, key=ratios.__getitem__)] < 1:
        again = interleaved({"default": default.call, best: calls[best]}, budget_s=2)
        lost = max(1.0, paired_ratio(again["default"], again[best]).median)
    print(f"{label}: {took * 1e6:,.0f} µs, regret {lost:.2f}")
    for name, _, before, after in found:
        estimated, measured = (after - before) * 1e6, (ratios[name] - 1) * took * 1e6
        print(
            f"  {name:24} on {before * 1e6:9,.0f}: estimated {estimated:+10,.0f}, "
            f"measured {measured:+10,.0f}, {ratios[name]:5.2f}x the time",
            flush=True,
        )
    jax.clear_caches()
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=BENCHMARKS)
    parser.add_argument("--small", action="store_true", help="the size before the large one")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    regrets = {}
    for name in options.programs:
        size = list(EXAMPLES[name].sizes)[-2 if options.small else -1 :][0]
        regrets[name] = regret(f"{name} {size}", *EXAMPLES[name].at(size))
    worst = max(regrets, key=regrets.__getitem__)
    mean = statistics.geometric_mean(regrets.values())
    print(f"JAX {jax.__version__}: regret {mean:.2f}, at worst {regrets[worst]:.2f} ({worst})")


if __name__ == "__main__":
    main()
