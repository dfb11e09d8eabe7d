"""Tracing a user's function with its control flow converted, and what to try if that fails."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from workbench.compiler.frontend.python.blocks import check_frozen
from workbench.compiler.frontend.python.checks import unless_failed
from workbench.compiler.frontend.python.effects import home_of
from workbench.compiler.frontend.python.faults import diagnosed
from workbench.compiler.frontend.python.floats import Origin, as_float
from workbench.compiler.frontend.python.functions import converted
from workbench.compiler.frontend.python.heap import Heap
from workbench.compiler.frontend.python.integers import LARGEST_ARGUMENT, as_integer
from workbench.compiler.frontend.python.session import (
    ConversionError,
    Need,
    NeedsValue,
    Session,
    current,
    using,
)
from workbench.compiler.frontend.python.source import is_library_module

T = TypeVar("T")
Function = Callable[..., Any]


def as_argument(tracer: Any, kind: type) -> None:
    """Note that the caller gave a number of this type, where the function has this tracer."""
    if kind is int:
        as_integer(tracer, LARGEST_ARGUMENT)
        current().has_integer_arguments = True
    elif issubclass(kind, float):
        as_float(tracer, Origin.ARGUMENT)


def _home(f: Function) -> str:
    while isinstance(f, partial):
        f = f.func
    return home_of(f)


def _package(f: Function) -> str | None:
    is_installed = is_library_module(home := _home(f)) and not home.startswith(("jax", "workbench"))
    return home.partition(".")[0] if is_installed else None


def as_users(f: Function) -> AbstractContextManager[Session]:
    """Within this, the package of `f` counts as the user's code, even if it is installed."""
    return using(Session(package=_package(f)))


def with_control_flow(trace: Callable[[Function], T], f: Function, static: Any) -> tuple[T, T]:
    """`trace(f)`, where `f` may branch and loop on traced values. It is also given `static`.

    The second result is the same, unless checks or Python's digits were added: it is from before.
    """
    if is_library_module(_home(f)):
        # An installed function is converted only if it has to be, and then with its package.
        with suppress(Exception):
            return (traced := trace(f)), traced
    package = _package(f)
    session = Session(rolls=True, package=package)
    try:
        return _exactly(trace, f, static, session)
    except Exception as error:
        failure = error
    if session.has_rolled:
        # The program may need, as a Python number, something that a kept loop computed.
        try:
            return _exactly(trace, f, static, Session(rolls=False, package=package))
        except Exception as error:
            failure = error
    if isinstance(failure, ConversionError):
        raise failure
    with suppress(Exception):
        return (traced := trace(f)), traced
    raise failure


def _exactly(
    trace: Callable[[Function], T], f: Function, static: Any, session: Session
) -> tuple[T, T]:
    first = _converted(trace, f, static, session)
    if Need.ARGUMENTS in session.needs or (session.has_integer_arguments and session.has_promoted):
        session.has_rolled = False
        raise NeedsValue("a number among the arguments is needed with all its digits")
    if not session.needs:
        return first, first
    is_exact = Need.EXACTNESS in session.needs
    exact = Session(rolls=session.rolls, is_exact=is_exact, checks=True, package=session.package)
    return _converted(trace, f, static, exact), first


def _converted(trace: Callable[[Function], T], f: Function, static: Any, session: Session) -> T:
    with using(session):
        heap = Heap(f, static)
        session.outside = frozenset(heap.holders) - {id(session.failed)}
        session.streams = heap.streams.identities
        own = converted(f) or f
        try:
            traced = trace(partial(unless_failed, own))
            check_frozen()
            if session.failure:
                raise session.failure
        except Exception as error:
            if (found := diagnosed(error, is_conditional=False)) is None:
                raise
            raise found from found.__cause__
        finally:
            session.forget_tracers()
    return traced
