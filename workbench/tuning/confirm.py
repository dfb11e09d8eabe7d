"""What the caller's own process compiles: the baseline before a search, and its winner after."""

from copy import deepcopy
from typing import NamedTuple

import jax
import numpy as np

from workbench.api.calls import Function, wrapped
from workbench.api.subject import Executable
from workbench.diagnostics.agreement import as_numbers, excess_error
from workbench.diagnostics.timing import Ratio, interleaved, paired_ratio, seconds
from workbench.experiments.runs import Variant
from workbench.experiments.variants import AS_IS, BASELINE
from workbench.tuning.evaluate import Evaluator
from workbench.tuning.problem import Problem, canonical
from workbench.tuning.space import Settings, Trial

DEFAULT, TUNED, REJECTED = "default", "tuned", "best trial"

#: A gain is claimed only if the whole of its interval is above this.
_SURELY = 1.03
_ROUNDS, _SAMPLE_SECONDS = 31, 0.012
_BEHIND, _NOISE_SECONDS = 1.1, 50e-6


class Start(NamedTuple):
    evaluator: Evaluator
    #: The baseline's name, and its executable.
    baseline: str
    executable: Executable

    def confirming_seconds(self, budget_s: float) -> float:
        calls = (self.executable.call, self.evaluator.default.call, self.evaluator.default.call)
        round_s = sum(max(seconds(call), _SAMPLE_SECONDS) for call in calls)
        return max(min(0.1 * budget_s, _ROUNDS * round_s), 9 * round_s)

    def is_behind(self) -> bool:
        """Whether the default is plainly slower than the baseline. A brief call is too noisy."""
        calls = {DEFAULT: self.evaluator.default.call, BASELINE: self.executable.call}
        took = {name: min(seconds(call) for _ in range(3)) for name, call in calls.items()}
        return took[DEFAULT] > _BEHIND * took[BASELINE] + _NOISE_SECONDS


class Outcome(NamedTuple):
    settings: Settings
    #: Whether they are the search's, and not the default.
    is_new: bool
    function: Function
    #: Over the baseline.
    measured: Ratio
    tuning_speedup: float
    #: What was timed, the baseline first, and its samples.
    variants: dict[str, Variant]
    times: dict[str, np.ndarray]

    @property
    def speedup(self) -> float:
        is_clear = self.measured.low > _SURELY or self.measured.high < 1 / _SURELY
        return self.measured.median if is_clear else 1.0


def started(problem: Problem) -> Start:
    """A fault in the user's function shows here, as JAX or the conversion reports it."""
    executable = problem.jitted(problem.by_jax(problem.pure.f))
    if executable is None:
        pure = problem.pure
        default = pure.function(problem.config({}))
        evaluator = Evaluator(problem, as_numbers(wrapped(default(*pure.args, **pure.kwargs))))
        return Start(evaluator, DEFAULT, evaluator.default.executable)
    evaluator = Evaluator(problem, as_numbers(executable.call()))
    is_same = canonical(executable.compiled.as_text()) == canonical(evaluator.default.hlo)
    if is_same and not problem.base.decisions:
        executable = executable._replace(call=evaluator.default.call)
    return Start(evaluator, AS_IS if problem.argnums is None else BASELINE, executable)


def confirmed(start: Start, best: Trial, budget_s: float) -> Outcome:
    """The search picked `best` for its luck as well as its speed, so it is timed afresh."""
    evaluator, problem = start.evaluator, start.evaluator.problem
    default = evaluator.default
    variants = {
        start.baseline: Variant(start.executable, error=0.0),
        DEFAULT: Variant(
            default.executable, problem.config(default.settings), evaluator.default_error
        ),
    }
    if best.settings != default.settings:
        built = problem.build(best.settings)
        error, excess = excess_error(built.call(), evaluator.expected)
        if excess <= evaluator.allowed:
            variants[TUNED] = Variant(built.executable, problem.config(best.settings), error)
    times = _timed(variants, budget_s)
    found = paired_ratio(times[DEFAULT], times[TUNED]) if TUNED in times else Ratio(1, 1, 1)
    is_new = found.low > _SURELY
    if TUNED in variants and not is_new:
        message = "it is not surely quicker than the default, which is returned."
        variants[REJECTED] = variants.pop(TUNED)._replace(message=message)
        times[REJECTED] = times.pop(TUNED)
    settings = best.settings if is_new else default.settings
    function = problem.compiled_function(problem.config(settings))
    # The first call would otherwise move the state of the user's modules on.
    given = problem.args, problem.kwargs
    args, kwargs = given if problem.pure.args is problem.args else deepcopy(given)
    jax.block_until_ready(function(*args, **kwargs))
    measured = paired_ratio(times[start.baseline], times[TUNED if is_new else DEFAULT])
    gain = found.median if is_new else 1.0
    return Outcome(settings, is_new, function, measured, gain, variants, times)


def _timed(variants: dict[str, Variant], budget_s: float) -> dict[str, np.ndarray]:
    """Variants that are the same code share their samples, so that noise shows no gain."""
    names = {variant.executable.call: name for name, variant in variants.items()}
    calls = {name: call for call, name in names.items()}
    times = interleaved(calls, rounds=_ROUNDS, sample_s=_SAMPLE_SECONDS, budget_s=budget_s)
    return {name: times[names[variant.executable.call]] for name, variant in variants.items()}
