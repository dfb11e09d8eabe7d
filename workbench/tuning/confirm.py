"""What the caller's own process compiles: the baseline before a search, and its winner after."""

from functools import partial
from typing import NamedTuple

import jax

from workbench.experiments.timing import Call, Ratio, interleaved, paired_ratio, seconds
from workbench.pipeline.calls import wrapped
from workbench.pipeline.transforms import Function
from workbench.tuning.evaluate import Evaluator, as_numbers, excess_error
from workbench.tuning.problem import Problem, canonical
from workbench.tuning.space import Settings, Trial

#: A gain is claimed only if the whole of its interval is above this.
_SURELY = 1.03
_ROUNDS, _SAMPLE_SECONDS = 31, 0.012


class Start(NamedTuple):
    evaluator: Evaluator
    #: The baseline's name, and a call of it.
    baseline: str
    call: Call

    def confirming_seconds(self, budget_s: float) -> float:
        calls = (self.call, self.evaluator.default.call, self.evaluator.default.call)
        round_s = sum(max(seconds(call), _SAMPLE_SECONDS) for call in calls)
        return max(min(0.1 * budget_s, _ROUNDS * round_s), 9 * round_s)


class Outcome(NamedTuple):
    settings: Settings
    #: Whether they are the search's, and not the default.
    is_new: bool
    function: Function
    #: Over the baseline.
    measured: Ratio
    tuning_speedup: float

    @property
    def speedup(self) -> float:
        is_clear = self.measured.low > _SURELY or self.measured.high < 1 / _SURELY
        return self.measured.median if is_clear else 1.0


def started(problem: Problem) -> Start:
    """A fault in the user's function shows here, as JAX or the conversion reports it."""
    try:
        lowered, leaves = problem.lowered(problem.baseline())
        executable = lowered.compile()
    except (TypeError, ValueError):
        executable = None
    if executable is None:
        default = problem.function(problem.config(problem.start))
        evaluator = Evaluator(problem, as_numbers(wrapped(default(*problem.args))))
        return Start(evaluator, "default", evaluator.default.call)
    name = "jit" if problem.argnums is None else "jit(grad)"
    call = partial(executable, *leaves)
    evaluator = Evaluator(problem, as_numbers(call()))
    is_same = canonical(executable.as_text()) == canonical(evaluator.default.hlo)
    return Start(
        evaluator, name, evaluator.default.call if is_same and not problem.base.decisions else call
    )


def confirmed(start: Start, best: Trial, budget_s: float) -> Outcome:
    """The search picked `best` for its luck as well as its speed, so it is timed afresh."""
    evaluator, problem = start.evaluator, start.evaluator.problem
    calls = {"default": evaluator.default.call}
    calls |= {} if start.call is evaluator.default.call else {"baseline": start.call}
    if best.settings != evaluator.default.settings:
        built = problem.build(best.settings)
        if excess_error(built.call(), evaluator.expected)[1] <= evaluator.allowed:
            calls["best"] = built.call
    times = interleaved(calls, rounds=_ROUNDS, sample_s=_SAMPLE_SECONDS, budget_s=budget_s)
    found = paired_ratio(times["default"], times["best"]) if "best" in times else Ratio(1, 1, 1)
    is_new = found.low > _SURELY
    settings = best.settings if is_new else evaluator.default.settings
    function = problem.compiled_function(problem.config(settings))
    jax.block_until_ready(function(*problem.args))
    measured = paired_ratio(
        times.get("baseline", times["default"]), times["best" if is_new else "default"]
    )
    return Outcome(settings, is_new, function, measured, found.median if is_new else 1.0)
