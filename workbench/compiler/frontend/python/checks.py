"""Raising at run time where Python would raise, as it does at an index past the end of a list.

A call has one flag, which traced blocks carry like any variable, and which is tested once, at the
end. So a loop that may fail holds no call to the host. The first trace only notes that checks are
needed, and a second makes them: stored configs know a program by the first.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from workbench.compiler.frontend.python.session import Need, current, here
from workbench.runtime.predicates import everywhere
from workbench.runtime.raising import raising_if


class Unsure(NamedTuple):
    """What a variable holds if only some of the paths to here have set it."""

    value: Any
    is_set: Any


def fails_if(failed: Any, error: Exception, value: Any, *, is_always_checked: bool = False) -> Any:
    """`value`. The call will raise `error` if it comes here and the traced flag `failed` is set."""
    session = current()
    if not (session.checks or is_always_checked):
        session.needs |= Need.CHECKS
        return value
    if where := here():
        error = type(error)(f"{where.file}:{where.line}: {error}")
    session.errors.setdefault(str(error), error)
    if is_carried():
        session.failed.cell_contents = failed | session.failed.cell_contents
        return value
    # The flag could not leave this `vmap` or `scan` of the user's, so it is tested here.
    failed = reduce(jnp.logical_and, (level.predicate for level in session.levels), failed)
    return raising_if(~everywhere(~failed), [error], value)


def is_carried() -> bool:
    """Whether only traced blocks of ours, and no transformation, lie between the call and here."""
    return bool(current().carrying == get_opaque_trace_state())


def unless_failed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The results of a call, whose computation raises if any check in it has failed."""
    session = current()
    session.carrying, session.failed.cell_contents = get_opaque_trace_state(), False
    results = function(*args, **kwargs)
    if (flag := session.failed.cell_contents) is False:
        return results
    # Under vmap, a test of each member would call the host whatever it found.
    flag = ~everywhere(~flag) if session.checks else flag
    return raising_if(flag, list(session.errors.values()), results)


def if_set(value: Any, name: str) -> Any:
    """The value of a variable that is being read."""
    if type(value) is not Unsure:
        return value
    error = UnboundLocalError(f"{name} is read, and has not been set")
    return fails_if(current().checks and ~value.is_set, error, value.value)
