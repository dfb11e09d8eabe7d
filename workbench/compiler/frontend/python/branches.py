"""`if`, conditional expressions, `and` and `or`."""

from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench import compat
from workbench.compiler.frontend.python.blocks import Block, Forms, traced, within
from workbench.compiler.frontend.python.heap import Heap
from workbench.compiler.frontend.python.holders import Lost, Variable
from workbench.compiler.frontend.python.integers import as_integer, as_static, is_static, is_traced
from workbench.compiler.frontend.python.session import ConversionError, current, refusal, using
from workbench.runtime import late
from workbench.runtime.batching import LARGEST_COPIED

Thunk = Callable[[], Any]


def truth(value: Any) -> Any:
    """`bool(value)`, which is traced if `value` is."""
    if not is_traced(value):
        return bool(value)
    if value.size != 1:
        raise refusal(
            f"an array of shape {value.shape} has no one truth value. Test x.any() or x.all(), or "
            "choose element by element with jnp.where"
        )
    value = value.reshape(()) if value.shape else value
    return value if value.dtype == bool else as_static(value != 0, value)


def branch(test: Any, then: Thunk, otherwise: Thunk) -> None:
    """The statement `if`."""
    if is_traced(test):
        with using(current()):
            _traced_branch(Heap(then, otherwise), test, then, otherwise)
    else:
        (then if test else otherwise)()


def _traced_branch(heap: Heap, test: Any, then: Thunk, otherwise: Thunk) -> None:
    arms = [
        traced(heap, partial(within, predicate, arm))
        for predicate, arm in ((test, then), (~test, otherwise))
    ]
    places = arms[0].changes | arms[1].changes
    forms = Forms.of(
        {place: [arm.value(place) for arm in arms] for place in places},
        private=arms[0].private | arms[1].private,
    )

    def run(arm: Block) -> list[Any]:
        return forms.filled(arm.value, arm.replay())

    forms = forms if is_static(test) else forms.by_the_data()
    shares = any(np.size(x) > LARGEST_COPIED for arm in arms for x in _constants(arm))
    cond = partial(lax.cond, test, *(partial(run, arm) for arm in arms))
    forms.assign(forms.named(_sharing_under_vmap(cond) if shares else cond()))


def _constants(arm: Block) -> Any:
    return compat.open_jaxpr(arm.jaxpr)[1]


def _sharing_under_vmap(cond: Thunk) -> Any:
    """A late call's rule for `vmap` spares each member a copy of the arrays that the arms read."""
    jaxpr, tracers = compat.split_tracers(jax.make_jaxpr(cond)())
    if late.can_call(jaxpr):
        return late.late_call(jaxpr, late.as_it_is, *tracers)
    return late.as_it_is(jaxpr)(*tracers)


def choose(test: Any, then: Thunk, otherwise: Thunk, *roots: Any) -> Any:
    """The expression `then() if test else otherwise()`. They reach `roots` and their closures."""
    if not is_traced(test):
        return (then if test else otherwise)()
    chosen = CellType()

    def keep(arm: Thunk) -> None:
        chosen.cell_contents = arm()

    with using(current()):
        heap = Heap(then, otherwise, chosen, *roots)
        _traced_branch(heap, test, partial(keep, then), partial(keep, otherwise))
        (value,) = Variable(chosen).before.values()
    if isinstance(value, Lost):
        raise ConversionError(f"this expression {value.problem}", value.where)
    return value


def both(first: Any, second: Thunk, *roots: Any) -> Any:
    """`first and second()`."""
    return choose(truth(first), second, lambda: False if _is_flag(first) else first, *roots)


def either(first: Any, second: Thunk, *roots: Any) -> Any:
    """`first or second()`."""
    return choose(truth(first), lambda: True if _is_flag(first) else first, second, *roots)


def negation(value: Any) -> Any:
    return as_static(as_integer(jnp.logical_not(value)), value) if is_traced(value) else not value


def _is_flag(value: Any) -> bool:
    return is_traced(value) and value.dtype == bool and not value.shape
