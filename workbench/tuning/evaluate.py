"""Compiling a candidate, for the whole program or for one kernel, and having it judged."""

import math
from dataclasses import replace

import numpy as np

from workbench.compiler.backends.xla.hlo import summary
from workbench.compiler.cost import estimate
from workbench.compiler.ir.keys import Recent
from workbench.compiler.pipeline.compilation import Compilation
from workbench.diagnostics.agreement import excess_error, mended
from workbench.diagnostics.roofline.limit import limit_and_share
from workbench.diagnostics.timing import interleaved, seconds
from workbench.diagnostics.trace.details import swell_of
from workbench.tuning.kernels import best_partitions, profile_of
from workbench.tuning.pins import cancelled
from workbench.tuning.problem import Built, Problem
from workbench.tuning.racing import Judge, Request, Within
from workbench.tuning.space import Settings, Trial
from workbench.tuning.subgraphs import SubgraphEvaluator, subgraphs_of

_SAMPLE_SECONDS = 0.008
#: One that gains this much has moved the time elsewhere, and is profiled.
_RESHAPING = 1.15
#: The operands of this many subgraphs are kept.
_MOST_SUBGRAPHS = 16


def _estimate(compilation: Compilation) -> float:
    return estimate.work(compilation.body.ops, compilation.context.target)


def _trial_of(built: Built) -> Trial:
    executable, compilation = built.executable, built.executable.compilation
    return Trial(
        built.settings,
        sites=built.sites,
        compile_s=executable.compile_s,
        temp_bytes=executable.temp_bytes,
        swell=swell_of(compilation.record.segments) if compilation else {},
        code=built.code,
        work=summary(built.hlo) | {"estimate": _estimate(compilation) if compilation else 0},
    )


class Evaluator:
    """It keeps the default's executable and the best one, which it times each candidate beside."""

    def __init__(self, problem: Problem, expected: list[np.ndarray]) -> None:
        self.problem = problem
        self.default = self.best = self.latest = problem.build({})
        # Where the default itself differs from JAX, as a stable form may, so may the others.
        self.expected = mended(expected, own := self.default.call())
        self.default_error, excess = excess_error(own, self.expected)
        self.allowed = max(1.0, 4 * excess) if math.isfinite(excess) else 1.0
        self._judge = Judge(self.expected, self.allowed, _SAMPLE_SECONDS)
        self._subgraphs = Recent[SubgraphEvaluator](_MOST_SUBGRAPHS)

    def default_trial(self) -> Trial:
        samples = [seconds(call := self.default.call)]
        if samples[0] < _SAMPLE_SECONDS:
            samples = interleaved({"": call}, rounds=5, sample_s=_SAMPLE_SECONDS)[""].tolist()
        return replace(
            _trial_of(self.default),
            speedup=1.0,
            samples=samples,
            seconds=float(np.median(samples)),
            error=self.default_error,
            profile=profile_of(self.default),
            subgraphs=self._schedules(self.default),
            share_of_limit=limit_and_share(self.default.executable, samples)[1],
        )

    def __call__(self, request: Request) -> Trial:
        try:
            evaluate = self._subgraph(request.subgraph) if request.subgraph else self._tried
            return evaluate(request)
        except Exception as error:
            is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            return Trial(request.settings, "memory" if is_memory else "error", message=message)

    def _built(self, settings: Settings) -> Built:
        kept = (x for x in (self.best, self.latest, self.default) if x.settings == settings)
        return next(kept, None) or self.problem.build(settings)

    def _schedules(self, built: Built) -> dict[str, Settings]:
        return {name: x.schedule for name, x in subgraphs_of(self.problem, built).items()}

    def _subgraph(self, within: Within) -> SubgraphEvaluator:
        fingerprint, host, _ = within
        return self._subgraphs.get(fingerprint) or self._subgraphs.put(
            fingerprint,
            SubgraphEvaluator(self.problem, self._built(host), fingerprint, self.allowed),
        )

    def _tried(self, request: Request) -> Trial:
        self.best, settings = self._built(request.best), request.settings
        built = self.problem.build(
            best_partitions(self.problem, settings) if request.by_kernel else settings
        )
        if message := cancelled(self.default.held, built.held):
            return Trial(built.settings, "pinned", message=message)
        trial = self._judge(_trial_of(built), built.call, self.best.call, request)
        if trial.gain:
            self.latest, trial.subgraphs = built, self._schedules(built)
            if trial.gain.median > _RESHAPING and not request.is_thorough:
                trial.profile = profile_of(built)
            if trial.gain.low > 1 and not request.is_thorough:
                _, trial.share_of_limit = limit_and_share(built.executable, trial.samples)
        return trial
