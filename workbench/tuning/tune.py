"""`tune`: set a search up, run it, and confirm its winner afresh."""

import inspect
import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import psutil

from workbench import devices
from workbench.api.calls import Argnums, Function
from workbench.api.carrying import family_of
from workbench.api.data import config_for
from workbench.api.models import is_model, subject_of
from workbench.compiler.rewrite import GROUPS, Choice
from workbench.config import Config, checked
from workbench.devices import DeviceLike
from workbench.diagnostics.roofline.limit import limit_and_share
from workbench.experiments.columns import frame
from workbench.experiments.log import DEFAULT_LOG, Writer
from workbench.experiments.runs import Run, Tags, tags_of
from workbench.formats.database import FilePath
from workbench.tuning.arguments import (
    check_arguments,
    check_kinds,
    check_limits,
    checked_program,
    enqueued,
    keywords_for,
    lost_in_a_sampler,
    not_searched,
    options_as_source,
    searched_by,
)
from workbench.tuning.confirm import DEFAULT, TUNED, confirmed, started
from workbench.tuning.evaluate import Evaluator
from workbench.tuning.experience import Logs, lessons_in
from workbench.tuning.parcel import packed
from workbench.tuning.pools import Cluster, InProcess, Local, Pool
from workbench.tuning.problem import Problem
from workbench.tuning.progress import Progress, Recorder
from workbench.tuning.result import Tuned
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.search import Limits, Search
from workbench.tuning.space import Space
from workbench.tuning.store import Store
from workbench.tuning.strategies import DEFAULT_STRATEGY, STRATEGIES, ModelBased, Strategy
from workbench.tuning.strip import worth_table
from workbench.tuning.worker import CannotStart, Worker
from workbench.warning import warn


def tune(
    f: Function,
    *args: Any,
    argnums: Argnums | None = None,
    has_aux: bool = False,
    budget_s: float = 60,
    strategy: str | type[Strategy] = DEFAULT_STRATEGY,
    schedule: str = "joint",
    executor: Any = None,
    log: FilePath | None = DEFAULT_LOG,
    config: Config | None = None,
    passes: Sequence[str] = GROUPS,
    enqueue: Sequence[Mapping[str, Choice] | Config] | Mapping[str, Choice] | Config = (),
    store: FilePath | None = None,
    fast_math: bool = False,
    max_trials: int | None = None,
    trial_timeout_s: float | None = None,
    trial_memory: int | None = None,
    seed: int = 0,
    progress: Progress = True,
    device: DeviceLike = None,
    tags: Tags = None,
    stop: threading.Event | None = None,
    learn_from: Logs | None = None,
    kwargs: Mapping[str, Any] | None = None,
    include_data: bool = False,
    **keywords: Any,
) -> Tuned:
    """Search for the quickest way to compile `f`, or its value and gradient if `argnums` is given.

    For a NumPyro model, it is the gradient of the potential energy, and the config is for `bind`.
    An interrupt ends the search early, and the best so far is confirmed and returned.

    Args:
        budget_s: The seconds that the whole call may take.
        strategy: "exhaustive", "random", "annealing", "evolutionary", "model" or "policy".
        schedule: The order of the passes: "joint", "sequential" or "mixed".
        executor: A Dask client, whose workers run the trials.
        log: The log that each trial is added to, or None.
        config: Its decisions are pinned, and the rest are searched.
        passes: Which of "coarsening", "layout", "fusion", "tiling" and "codegen" to search.
            A single step of the pipeline, such as "segments", may be named too.
        enqueue: Decisions to try first, each set as `Config.decisions` takes them.
        store: An SQLite file of confirmed choices, which the search starts from and adds to.
        fast_math: Whether LLVM may be let reorder arithmetic, and assume that it is finite.
        trial_timeout_s: By default, several times what the default takes to compile and run.
        trial_memory: In bytes. By default, half of what is free on the host, and on the device.
        progress: Whether to show a line on stderr; or a function that gets each trial's row.
        device: "cpu", "gpu" or "tpu". By default, JAX's.
        tags: Your own labels for the rows.
        stop: Setting this event ends the search as an interrupt does.
        learn_from: A log, or rows of one, whose trials the cost model learns from first.
        kwargs: Keyword arguments of `f`. Those that `tune` has no use for may be given directly.
        include_data: Whether the rows keep your data, which by default they leave out.
    """
    began, base = time.monotonic(), checked(config_for(f, config))
    check_arguments(f, strategy, schedule, learn_from)
    check_kinds(
        executor=executor,
        stop=stop,
        store=store,
        learn_from=learn_from,
        passes=passes,
        enqueue=enqueue,
        seed=seed,
    )
    wanted = searched_by(passes)
    groups = [group for group in GROUPS if not wanted.isdisjoint(searched_by(group))]
    left_out = searched_by(groups) - wanted
    check_limits(
        budget_s=budget_s,
        max_trials=max_trials,
        trial_timeout_s=trial_timeout_s,
        trial_memory=trial_memory,
    )
    start_at = {name: keywords.pop(name) for name in keywords.keys() & {"init_strategy"}}
    given = keywords_for(f, args, kwargs, keywords, inspect.signature(tune).parameters) | start_at
    if is_model(f, args, given):
        subject = subject_of(f, args, given, argnums, has_aux)
        f, args, argnums, given = subject.f, subject.args, subject.argnums, {}
    problem, writer = Problem(f, args, argnums, base, has_aux=has_aux, kwargs=given), Writer(log)
    left_out |= lost_in_a_sampler(problem)
    sets = [enqueue] if isinstance(enqueue, Mapping | Config | str) else enqueue
    manual = [enqueued(problem, each) for each in sets]
    kind = STRATEGIES[strategy] if isinstance(strategy, str) else strategy
    name = strategy if isinstance(strategy, str) else strategy.__name__
    options = options_as_source(
        base,
        passes,
        budget_s=budget_s,
        max_trials=max_trials,
        fast_math=fast_math,
        enqueue=manual,
        store=store and str(store),
    )

    with devices.using(device), ExitStack() as stack:
        known, fingerprint = Store(store), checked_program(problem)
        lessons = [] if learn_from is None else lessons_in(learn_from, fingerprint)
        run = Run(
            problem,
            writer,
            strategy=name,
            schedule=schedule,
            seed=seed,
            tags=tags_of(tags),
            options=options,
            include_data=include_data,
        )
        # A TPU belongs to one process, and a cluster has workers of its own.
        is_local = executor is None and devices.backend() != "tpu"
        worker = stack.enter_context(closing(Worker())) if is_local else None
        start = started(problem)
        default = start.evaluator.default_trial()
        space = Space(default, groups, not_searched(base, fast_math) | left_out, seed)
        recorder = Recorder(run, problem, space, began, budget_s, progress)
        recorder.add("default", default)
        confirming_s = start.confirming_seconds(budget_s)
        free = devices.free_bytes(devices.current(), is_for_another_process=is_local)
        limits = Limits(
            began + budget_s - confirming_s,
            max_trials or math.inf,
            trial_timeout_s or 5 + 5 * (default.compile_s or 0) + 100 * default.samples[0],
            trial_memory or psutil.virtual_memory().available // 2,
            trial_memory or (None if free is None else max(free // 2, 1)),
        )
        search = Search(
            space,
            ModelBased(space, lessons) if lessons else kind(space),
            SCHEDULES[schedule],
            groups,
            known,
            limits,
            lambda step, trial: recorder.add(step.origin, trial, step.candidate.predicted),
            manual,
            stop or threading.Event(),
            start.is_behind(),
        )
        with suppress(KeyboardInterrupt):
            _run(search, start.evaluator, fingerprint, worker, executor)
        stack.close()
        outcome = confirmed(start, space.best, confirming_s)
        winner = space.best if outcome.is_new else default
        kept = TUNED if outcome.is_new else DEFAULT
        limit, share = limit_and_share(outcome.variants[kept].executable, outcome.times[kept])

    if outcome.is_new:
        known.save(space.best)
    recorder.finish(outcome)
    family = family_of(problem.traced, is_gradient=argnums is not None)
    speedup, (_, low, high) = outcome.speedup, outcome.measured
    return Tuned(
        outcome.function if device is None else _on(device, outcome.function),
        replace(problem.config(outcome.settings), program=fingerprint, family=family),
        speedup,
        (min(low, speedup), max(high, speedup)),
        start.baseline,
        outcome.tuning_speedup,
        frame(run.rows),
        worth_table(winner, default, search.worth, outcome.tuning_speedup),
        share,
        search.ended_at_peak,
        limit,
    )


def _on(device: DeviceLike, function: Function) -> Function:
    return devices.using(devices.resolved(device))(function)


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
        warn(
            f"a worker cannot run the function, so trials run here, unguarded: {error}",
            RuntimeWarning,
        )
        pool.close()
        search.run(InProcess(evaluator))
    finally:
        pool.close()
