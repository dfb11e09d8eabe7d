"""Checking what `tune` is given, and working out what it may search."""

import difflib
import inspect
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax

from workbench.api import launch
from workbench.api.calls import name_of
from workbench.api.carrying import check_program
from workbench.api.models import posterior_of
from workbench.compiler.passes import order
from workbench.compiler.rewrite import GROUPS, Choice
from workbench.config import Config, ConfigWarning, unknown
from workbench.tuning.pins import needs_coarsening, pinned_by
from workbench.tuning.problem import Problem
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.space import Settings, decision_of
from workbench.tuning.strategies import STRATEGIES, Strategy
from workbench.warning import warn

_PATH = (str, os.PathLike, type(None))
#: What each argument must be, and the test of that.
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "executor": ("a Dask client or None", lambda x: x is None or hasattr(x, "get_executor")),
    "stop": ("a threading.Event or None", lambda x: not x or hasattr(x, "is_set")),
    "store": ("a path or None", lambda x: isinstance(x, _PATH)),
    "learn_from": (
        "a log's path, several, or its rows",
        lambda x: isinstance(x, (*_PATH, Iterable)),
    ),
    "passes": ("a pass's name, or several", lambda x: isinstance(x, Iterable)),
    "enqueue": ("a dict or a Config, or several", lambda x: isinstance(x, Config | Iterable)),
    "seed": ("a whole number", lambda x: x is None or (isinstance(x, Real) and x % 1 == 0)),
}


def enqueued(problem: Problem, given: Mapping[str, Choice] | Config) -> Settings:
    if not isinstance(given, Mapping | Config):
        raise TypeError(f"enqueue takes dicts of decisions and Configs, not {reprlib.repr(given)}")
    if isinstance(given, Config):
        limit = {"segment_limit": given.segment_limit} if given.sets_segment_limit else {}
        given = {**given.decisions, **limit}
    pinned = pinned_by(problem.base)
    for key in (key for key in given if not pinned.isdisjoint((key, decision_of(key)))):
        raise ValueError(f"{key} cannot be enqueued, since the config pins it")
    problem.config(settings := dict(given))
    return settings


def checked_program(problem: Problem) -> str:
    """Its fingerprint, if it may be tuned."""
    try:
        traced = problem.traced
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{problem.name} cannot be traced, so nothing is compiled that could be tuned: "
            + str(error).partition("\n")[0]
        ) from error
    check_program(problem.base, traced, problem.name)
    effects = {type(effect).__name__ for effect in traced.jaxpr.effects}
    has_refs = any(isinstance(x, jax.Ref) for x in jax.tree.leaves((problem.args, problem.kwargs)))
    if has_refs or effects & {"WriteEffect", "AccumEffect"}:
        raise ValueError(
            "tuning would change the function's Refs thousands of times. Tune a pure one"
        )
    if effects:
        message = "the function has effects, which tuning will repeat thousands of times"
        warn(message, RuntimeWarning)
    return traced.fingerprint


def lost_in_a_sampler(problem: Problem) -> set[str]:
    """For a model, the decisions that cannot apply, since NumPyro makes the executable."""
    if (posterior := posterior_of(problem.f)) is None:
        return set()
    if not posterior.is_compiled_whole(*problem.args):
        warn(
            f"wb.bind cannot take a config that is tuned for {problem.name}, since it has discrete "
            "latent sites, effects or a derivative rule of its own. The tuned function still "
            "gives its potential energy and gradient",
            ConfigWarning,
        )
    return set(launch.executable_decisions())


def not_searched(base: Config, fast_math: bool) -> set[str]:
    ruled_out = {"fast_math": not fast_math, order.COARSEN.name: needs_coarsening(base)}
    return pinned_by(base) | {name for name, is_out in ruled_out.items() if is_out}


def check_limits(**limits: Any) -> None:
    for name, limit in limits.items():
        is_left_out = limit is None and name != "budget_s"
        if not is_left_out and not (isinstance(limit, Real) and 0 < float(limit) < math.inf):
            unit = " of seconds" if name.endswith("_s") else ""
            raise ValueError(f"{name} must be a positive number{unit}, not {limit!r}")


def check_arguments(f: Any, strategy: Any, schedule: Any, learn_from: Any) -> None:
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    is_own = isinstance(strategy, type) and issubclass(strategy, Strategy)
    if not is_own and str(strategy) not in STRATEGIES:
        raise ValueError(unknown("strategy", str(strategy), STRATEGIES))
    if learn_from is not None and strategy != "model":
        raise ValueError(f"only the strategy 'model' learns from a log, and not {strategy!r}")
    if str(schedule) not in SCHEDULES:
        raise ValueError(unknown("schedule", str(schedule), SCHEDULES))


def check_kinds(**given: Any) -> None:
    for name, value in given.items():
        wanted, fits = _KINDS[name]
        if not fits(value):
            raise TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def keywords_for(
    f: Any, args: Sequence[Any], kwargs: Any, keywords: dict[str, Any], own: Iterable[str]
) -> dict[str, Any]:
    """The keyword arguments of `f`. One that it does not take may be a misspelling of our `own`."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must map names to values, not be {kwargs!r}")
    for name, value in keywords.items():
        if name in (kwargs or ()):
            raise TypeError(f"{name} is given both directly and in kwargs")
        try:
            inspect.signature(f).bind_partial(*args, **{name: value})
        except TypeError as error:
            hint = difflib.get_close_matches(name, list(own), n=1)
            remedy = f"; did you mean {hint[0]!r}?" if hint else ""
            raise TypeError(
                f"neither tune nor {name_of(f)} takes {name!r} here: {error}{remedy}"
            ) from None
        except ValueError:
            continue
    return {**(kwargs or {}), **keywords}


def searched_by(passes: Sequence[str]) -> set[str]:
    """The decisions of these passes, each of which is a group or one step of the pipeline."""
    known = {
        each.name: {x.name for x in each.decisions}
        for each in order.current().declared
        if each.decisions
    }
    decisions = order.current().decisions.values()
    known |= {group: {x.name for x in decisions if x.group == group} for group in GROUPS}
    for name in ("coarsening", "segments"):
        known[name].add("segment_limit")
    names = [passes] if isinstance(passes, str) else list(map(str, passes))
    for name in (name for name in names or ["(none)"] if name not in known):
        raise ValueError(unknown("pass", name, known))
    return {decision for name in names for decision in known[name]}


def options_as_source(base: Config, passes: Sequence[str], **others: Any) -> str:
    """The arguments that are not the default, as Python, for the log."""
    given = [f"{name}={value!r}" for name, value in others.items() if value]
    given += [f"passes={passes!r}"] * (passes != GROUPS)
    return ", ".join(given + [f"config=wb.{base!r}"] * (repr(base) != repr(Config())))
