"""`tune`: set a search up, run it, and confirm its winner afresh."""

import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import pandas as pd
import psutil

from workbench.experiments.log import LogPath
from workbench.experiments.timing import Call, Ratio, interleaved, paired_ratio, seconds
from workbench.passes import GROUPS
from workbench.passes.declare import Choice
from workbench.pipeline.config import Config, checked, unknown
from workbench.pipeline.transforms import Argnums, Function
from workbench.tuning.evaluate import Evaluator, as_numbers, excess_error
from workbench.tuning.parcel import packed
from workbench.tuning.pools import Cluster, InProcess, Local, Pool
from workbench.tuning.problem import Problem
from workbench.tuning.progress import Progress, Recorder
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.search import Limits, Search, Step
from workbench.tuning.space import Candidate, Space, Trial
from workbench.tuning.store import Store
from workbench.tuning.strategies import STRATEGIES, Strategy
from workbench.tuning.worker import CannotStart, Worker

#: A gain is claimed only if the whole of its interval is above this.
_SURELY = 1.03
_CONFIRMING_ROUNDS = 31
_EVEN = Ratio(1.0, 1.0, 1.0)


@dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The outcome of a search.

    Attributes:
        fn: The compiled function. It takes the arguments of `f`.
        config: What reproduces it, through `value_and_grad` or `coarsen`.
        speedup: Over `baseline`, measured afresh after the search. It is 1 if the two cannot be
            told apart.
        interval: The 95% interval of that measurement.
        baseline: "jit(grad)" or "jit", or "default" where JAX cannot compile the function.
        tuning_speedup: The part of `speedup` that the search found, over the default config.
        trials: A row for each trial. Its speedups are over the default config, and unconfirmed.
    """

    fn: Function
    config: Config
    speedup: float
    interval: tuple[float, float]
    baseline: str
    tuning_speedup: float
    trials: pd.DataFrame

    @property
    def rank_correlation(self) -> float:
        """Spearman's, of the cost model's predictions with the trials that it had not yet seen."""
        ranks = self.trials[["predicted", "speedup"]].dropna().rank()
        varies = len(ranks) > 2 and (ranks.nunique() > 1).all()
        return float(ranks.predicted.corr(ranks.speedup)) if varies else math.nan

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Tuned: {self.speedup:.2f}x over {self.baseline} ({low:.2f} to {high:.2f}), "
            f"{self.tuning_speedup:.2f}x of it from {len(self.trials) - 1} trials\n{self.config!r}"
        )


class _Start(NamedTuple):
    """What the caller's process has compiled before the search."""

    evaluator: Evaluator
    baseline: str
    call: Call


def tune(
    f: Function,
    *args: Any,
    argnums: Argnums | None = None,
    budget_s: float = 60,
    strategy: str | type[Strategy] = "evolutionary",
    schedule: str = "joint",
    executor: Any = None,
    log: LogPath | None = None,
    config: Config | None = None,
    passes: Sequence[str] = GROUPS,
    enqueue: Sequence[Mapping[str, Choice]] = (),
    store: str | os.PathLike[str] | None = None,
    fast_math: bool = False,
    max_trials: int | None = None,
    trial_timeout_s: float | None = None,
    trial_memory: int | None = None,
    seed: int = 0,
    progress: Progress = True,
) -> Tuned:
    """Search for the quickest way to compile `f`, or its value and gradient if `argnums` is given.

    An interrupt ends the search early, and the best so far is confirmed and returned.

    Args:
        budget_s: The seconds that the whole call may take.
        strategy: "exhaustive", "random", "annealing", "evolutionary", "model" or "policy".
        schedule: The order of the passes: "joint", "sequential" or "mixed".
        executor: A Dask client, whose workers run the trials.
        log: An SQLite file that each trial is appended to.
        config: Its decisions are pinned, and the rest are searched.
        passes: Which of "coarsening", "layout", "fusion", "tiling" and "codegen" to search.
        enqueue: Decisions to try first, each set as `Config.decisions` takes them.
        store: An SQLite file of confirmed choices, which the search starts from and adds to.
        fast_math: Whether LLVM may be let reorder arithmetic, and assume that it is finite.
        trial_timeout_s: By default, several times what the default takes to compile and run.
        trial_memory: In bytes. By default, half of what is free.
        progress: Whether to show a line on stderr; or a function that gets each trial's row.
    """
    began, base = time.monotonic(), checked(config)
    groups = _checked_arguments(f, budget_s, strategy, schedule, executor, passes)
    manual = [dict(Config(decisions=each).decisions) for each in enqueue]
    problem, known = Problem(f, args, argnums, base), Store(store)
    with ExitStack() as stack:
        is_exclusive = jax.default_backend() == "tpu"
        worker = None if executor is not None or is_exclusive else Worker()
        if worker is not None:
            stack.callback(worker.close)
        start, fingerprint = _started(problem), problem.fingerprint()
        built = start.evaluator.default
        default = Trial(
            built.settings,
            sites=built.sites,
            speedup=1.0,
            compile_s=built.compile_s,
            temp_bytes=built.temp_bytes,
            code=built.code,
        )
        default.samples = [seconds(built.call)]
        pinned = {*base.decisions, *(() if fast_math else ["fast_math"])}
        pinned |= {"segment_limit"} if base.segment_limit != Config().segment_limit else set()
        space = Space(default, groups, pinned, seed)
        recorder = Recorder(problem, space, began, budget_s, log, progress)
        recorder.add("default", default)

        round_s = seconds(start.call) + 2 * default.samples[0]
        confirming_s = max(min(0.1 * budget_s, _CONFIRMING_ROUNDS * (round_s + 0.04)), 9 * round_s)
        timeout = trial_timeout_s or 5 + 5 * built.compile_s + 100 * default.samples[0]
        memory = trial_memory or psutil.virtual_memory().available // 2
        search = Search(
            space,
            (STRATEGIES[strategy] if isinstance(strategy, str) else strategy)(space),
            SCHEDULES[schedule],
            groups,
            known,
            Limits(
                began + budget_s - confirming_s,
                math.inf if max_trials is None else max_trials,
                timeout,
                memory,
            ),
            lambda step, trial: recorder.add(step.origin, trial, step.candidate.predicted),
        )
        search.queued += [Step("manual", Candidate(problem.start | x, default)) for x in manual]
        warm = {
            k: x
            for k, x in known.choices.items()
            if k in default.sites and space.is_free(k, default.sites[k])
        }
        if space.is_new(problem.start | warm):
            search.queued.append(Step("store", Candidate(problem.start | warm, default)))
        with suppress(KeyboardInterrupt):
            _run(search, start.evaluator, fingerprint, worker, executor)

    winner, function, total, found = _confirmed(problem, start, space, confirming_s)
    if winner is not default:
        known.save(winner)
    is_clear = total.low > _SURELY or total.high < 1 / _SURELY
    speedup = total.median if is_clear else 1.0
    recorder.show(
        f"{len(recorder.rows) - 1} trials, {speedup:.2f}x over {start.baseline}", is_last=True
    )
    return Tuned(
        function,
        replace(problem.config(winner.settings), program=fingerprint),
        speedup,
        (min(total.low, speedup), max(total.high, speedup)),
        start.baseline,
        found.median,
        pd.DataFrame(recorder.rows),
    )


def _checked_arguments(
    f: Any, budget_s: Any, strategy: Any, schedule: Any, executor: Any, passes: Any
) -> list[str]:
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    if not isinstance(budget_s, Real) or not 0 < float(budget_s) < math.inf:
        raise ValueError(f"budget_s must be a positive number of seconds, not {budget_s!r}")
    if (
        not (isinstance(strategy, type) and issubclass(strategy, Strategy))
        and strategy not in STRATEGIES
    ):
        raise ValueError(unknown("strategy", str(strategy), STRATEGIES))
    if schedule not in SCHEDULES:
        raise ValueError(unknown("schedule", str(schedule), SCHEDULES))
    if executor is not None and not hasattr(executor, "get_executor"):
        raise TypeError(f"executor must be a Dask client or None, not {type(executor).__name__}")
    names = [passes] if isinstance(passes, str) else list(passes)
    for name in (name for name in names or ["(none)"] if name not in GROUPS):
        raise ValueError(unknown("pass", name, GROUPS))
    return [group for group in GROUPS if group in names]


def _started(problem: Problem) -> _Start:
    """A fault in the user's function shows here, as JAX or the conversion reports it."""
    try:
        lowered, leaves = problem.lowered(problem.baseline())
        name, call = (
            "jit" if problem.argnums is None else "jit(grad)",
            partial(lowered.compile(), *leaves),
        )
    except (TypeError, ValueError):
        name, call = (
            "default",
            partial(problem.function(problem.config(problem.start)), *problem.args),
        )
    evaluator = Evaluator(problem, as_numbers(call()))
    return _Start(evaluator, name, evaluator.default.call if name == "default" else call)


def _run(
    search: Search, evaluator: Evaluator, fingerprint: str, worker: Worker | None, executor: Any
) -> None:
    pool: Pool = InProcess(evaluator)
    try:
        if worker is not None or executor is not None:
            try:
                parcel = packed(evaluator.problem, fingerprint, evaluator.expected)
            except Exception as error:
                raise CannotStart(f"{type(error).__name__}: {error}") from error
            timeout = 60 + search.limits.timeout
            pool = Local(worker, parcel, timeout) if worker else Cluster(executor, parcel, timeout)
        search.run(pool)
    except CannotStart as error:
        if executor is not None:
            raise RuntimeError(f"the cluster's workers cannot run the function: {error}") from None
        warnings.warn(
            f"a worker cannot run the function, so trials run here, unguarded: {error}",
            RuntimeWarning,
            stacklevel=3,
        )
        pool.close()
        search.run(InProcess(evaluator))
    finally:
        pool.close()


def _confirmed(
    problem: Problem, start: _Start, space: Space, budget_s: float
) -> tuple[Trial, Function, Ratio, Ratio]:
    """The winner, its function, and its speedups over the baseline and over the default."""
    evaluator, best = start.evaluator, space.best
    calls = {"baseline": start.call, "default": evaluator.default.call}
    if best is not space.default:
        built = problem.build(best.settings)
        if excess_error(built.call(), evaluator.expected)[1] <= evaluator.allowed:
            calls["best"] = built.call
    times = interleaved(calls, rounds=_CONFIRMING_ROUNDS, sample_s=0.012, budget_s=budget_s)
    found = paired_ratio(times["default"], times["best"]) if "best" in times else _EVEN
    winner, name = (best, "best") if found.low > _SURELY else (space.default, "default")
    function = problem.compiled_function(problem.config(winner.settings))
    jax.block_until_ready(function(*problem.args))
    total = paired_ratio(times["baseline"], times[name])
    return winner, function, total, found if winner is best else _EVEN
