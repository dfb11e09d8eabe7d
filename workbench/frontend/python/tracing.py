"""Tracing a user's function with its control flow converted, and what to try if that fails."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from workbench import compat
from workbench.frontend.python.blocks import check_frozen
from workbench.frontend.python.effects import home_of
from workbench.frontend.python.faults import diagnosed
from workbench.frontend.python.functions import converted
from workbench.frontend.python.heap import Heap
from workbench.frontend.python.integers import unless_overflowed
from workbench.frontend.python.session import ConversionError, Session, using
from workbench.frontend.python.source import is_library_module

T = TypeVar("T")
Function = Callable[..., Any]

compat.hide_from_source_lines(os.path.dirname(__file__))


def with_control_flow(trace: Callable[[Function], T], f: Function, static: Any) -> T:
    """`trace(f)`, where `f` may branch and loop on traced values. It is also given `static`."""
    inner = f
    while isinstance(inner, partial):
        inner = inner.func
    home, package = home_of(inner), None
    if is_library_module(home):
        # An installed function is converted only if it has to be, and then with its package.
        with suppress(Exception):
            return trace(f)
        package = None if home.startswith(("jax", "workbench")) else home.partition(".")[0]
    session = Session(rolls=True, package=package)
    try:
        return _converted(trace, f, static, session)
    except Exception as error:
        failure = error
    if session.has_rolled:
        # The program may need, as a Python number, something that a kept loop computed.
        try:
            return _converted(trace, f, static, Session(rolls=False, package=package))
        except Exception as error:
            failure = error
    if isinstance(failure, ConversionError):
        raise failure
    with suppress(Exception):
        return trace(f)
    raise failure


def _converted(trace: Callable[[Function], T], f: Function, static: Any, session: Session) -> T:
    with using(session):
        session.outside = frozenset(Heap(f, static).holders) - {id(session.overflowed)}
        own = converted(f) or f
        try:
            traced = trace(lambda *args, **kwargs: unless_overflowed(own(*args, **kwargs)))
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
