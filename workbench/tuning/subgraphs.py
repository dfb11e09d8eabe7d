"""A kernel of ours as a problem of its own: its schedules are built and timed with no program.

A subgraph is one kernel; or several that share a site, as the two sweeps of a loop may.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench import compat
from workbench.compiler.backends.call import KernelCall, Plan
from workbench.compiler.backends.cpu.harness import Harness, recorded
from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.llvm.kernel import Generated
from workbench.compiler.ir.fingerprint import dataflow_digest
from workbench.compiler.ir.nodes import Opaque
from workbench.compiler.rewrite import Context
from workbench.compiler.rewrite.records import Record
from workbench.diagnostics.timing import Call, interleaved, paired_ratio
from workbench.tuning.pins import Held, cancelled, held_in
from workbench.tuning.problem import Built, Problem, settings_in
from workbench.tuning.racing import Judge, Request
from workbench.tuning.sites import is_of_schedule, sites_of
from workbench.tuning.space import Settings, Trial

_SAMPLE_SECONDS = 0.002
#: A kernel inside a loop of XLA's is run up to so many times in a row, to hide the cost of a call.
_MOST_REPEATS = 100


class Subgraph(NamedTuple):
    calls: list[KernelCall]
    #: The settings of its schedule in the program.
    schedule: Settings


def subgraphs_of(problem: Problem, built: Built) -> dict[str, Subgraph]:
    """By their fingerprints, which depend on their regions and sites and not on their schedules.

    Only a CPU's kernels can be run apart from their program.
    """
    compilation = built.executable.compilation
    assert compilation is not None
    found: list[tuple[set[str], list[KernelCall]]] = []
    sites: dict[KernelCall, str] = {}
    for op in compilation.body.walk() if compilation.context.backend == "cpu" else ():
        if isinstance(op, Opaque) and isinstance(op.apply, KernelCall) and op.apply not in sites:
            sites[op.apply] = str(op.site)
            record = _planned([op.apply], compilation.context)[1]
            keys, calls = set(sites_of(record, problem.base)), [op.apply]
            for other in [x for x in found if x[0] & keys]:
                found.remove(other)
                keys, calls = keys | other[0], other[1] + calls
            found.append((keys, calls))
    return {
        _digest(sorted(sites[x] + dataflow_digest(x.region) for x in calls)): Subgraph(
            calls, {key: choice for key, choice in built.settings.items() if key in keys}
        )
        for keys, calls in found
    }


def _on_cpu(kernel: Generated) -> Kernel:
    assert isinstance(kernel, Kernel)
    return kernel


def _digest(parts: Iterable[str]) -> str:
    return hashlib.blake2b("\n".join(parts).encode(), digest_size=8).hexdigest()


def _planned(calls: Sequence[KernelCall], context: Context) -> tuple[list[Plan], Record]:
    own = replace(context, listener=(record := Record()), used=set(), adjusted=[])
    with compat.classic_primitives():
        return [call.planned(own) for call in calls], record


class _Scheduled:
    """A subgraph under one schedule. LLVM compiles it at its first call."""

    def __init__(
        self, trial: Trial, held: Held, runs: list[tuple[Kernel, list[np.ndarray], int]]
    ) -> None:
        self.trial, self.held, self._runs = trial, held, runs

    @cached_property
    def _harnesses(self) -> list[Harness]:
        start = time.perf_counter()
        harnesses = [Harness(*run) for run in self._runs if run[2]]
        self.trial.compile_s = (self.trial.compile_s or 0) + time.perf_counter() - start
        return harnesses

    def __call__(self) -> list[np.ndarray]:
        return [x for harness in self._harnesses for x in harness()]


class SubgraphEvaluator:
    """It runs the program once for the operands, and takes the default schedule's results as right.

    `allowed` is the error that another schedule may have, as `excess_error` measures it.
    """

    def __init__(self, problem: Problem, built: Built, fingerprint: str, allowed: float) -> None:
        assert built.executable.compilation is not None
        subgraphs = subgraphs_of(problem, built)
        self._problem, self._calls = problem, subgraphs[fingerprint].calls
        self._context, self._program = built.executable.compilation.context, built.call
        self._others = {k: x for k, x in built.settings.items() if not is_of_schedule(k)}
        recordings = recorded(built.call, (_on_cpu(call.kernel) for call in self._calls))
        # Kernels with the same code are loaded once, and so are counted together.
        copies = Counter(call.kernel.load() for x in subgraphs.values() for call in x.calls)
        names = [call.kernel.load() for call in self._calls]
        runs = [recordings[name].runs / copies[name] for name in names]
        if not any(runs):
            raise ValueError("the program does not run this kernel on these arguments")
        #: How many calls here do the work of one call of the program.
        self._scale = max(1.0, max(runs) / _MOST_REPEATS)
        self._inputs = [
            (recordings[name].operands, int(np.ceil(count / self._scale)))
            for name, count in zip(names, runs, strict=True)
        ]
        self._default = self._best = self._latest = self._built({})
        self._judge = Judge([x.copy() for x in self._default()], allowed, _SAMPLE_SECONDS)

    def _built(self, settings: Settings) -> _Scheduled:
        start, problem = time.perf_counter(), self._problem
        context = replace(self._context, settings=problem.config(self._others | settings))
        plans, record = _planned(self._calls, context)
        kernels = [_on_cpu(x.generated(plan)) for x, plan in zip(self._calls, plans, strict=True)]
        # Trials are cheap here, so each site is changed on its own.
        sites = {
            key: site._replace(is_apart=False, twins=())
            for key, site in sites_of(record, problem.base).items()
        }
        trial = Trial(
            settings_in(record, sites, settings),
            sites=sites,
            compile_s=time.perf_counter() - start,
            temp_bytes=max(x.scratch_bytes for x in kernels),
            code=_digest(x.source for x in kernels),
        )
        runs = [(kernel, *given) for kernel, given in zip(kernels, self._inputs, strict=True)]
        return _Scheduled(trial, held_in(record, problem.base), runs)

    def _default_trial(self, program_s: float) -> Trial:
        """It is timed in turns with the program, so that its share of that is free of drift."""
        calls: dict[str, Call] = {"program": self._program, "own": self._default}
        program, own = interleaved(calls, rounds=3, sample_s=_SAMPLE_SECONDS).values()
        seconds = self._scale * program_s * paired_ratio(own, program).median
        return replace(self._default.trial, speedup=1.0, samples=own.tolist(), seconds=seconds)

    def __call__(self, request: Request) -> Trial:
        if not request.known:
            assert request.subgraph is not None
            return self._default_trial(request.subgraph.seconds)
        kept = (self._best, self._latest, self._default)
        best = next((x for x in kept if x.trial.settings == request.best), None)
        self._best, own = best or self._built(request.best), self._built(request.settings)
        if message := cancelled(self._default.held, own.held):
            return Trial(own.trial.settings, "pinned", message=message)
        self._latest = own
        return self._judge(own.trial, own, self._best, request)
