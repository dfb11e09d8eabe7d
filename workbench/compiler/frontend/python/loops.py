"""`while` and `for`.

A loop that Python could run is first traced whole, as a trial. If that fails, or the loop is too
short to be worth keeping, Python runs it after all.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from types import FunctionType
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.iterations import from_iteration, in_iteration
from workbench.compiler.frontend.python import ranges
from workbench.compiler.frontend.python.blocks import Block, Forms, traced, within
from workbench.compiler.frontend.python.branches import Thunk, both, choose, negation
from workbench.compiler.frontend.python.heap import Heap
from workbench.compiler.frontend.python.holders import Place
from workbench.compiler.frontend.python.integers import as_integer, as_static, is_traced
from workbench.compiler.frontend.python.rows import Rows, rows_of
from workbench.compiler.frontend.python.session import (
    ConversionError,
    current,
    here,
    refusal,
    using,
)

_FEWEST_ITERATIONS = 8
#: A loop with a static length is kept if it has this many iterations, or operations in all.
_MANY_ITERATIONS, _MANY_OPERATIONS = 128, 4096
#: What a branch and a loop inside it count for, in operations.
_WEIGHTS = {"cond": 128, "scan": 512, "while": 512}
_MOST_FAILED_TRIALS = 4
_MOST_GUARDED_ITERATIONS = 2000
_MOST_ROUNDS = 64
_MOST_UNROLLED = 40_000


_keeps_all = ContextVar("keeps_all_loops", default=False)


@contextmanager
def keeping_loops() -> Iterator[None]:
    """Within this, a loop is kept however short it is, if it can be. That is for a reader."""
    token = _keeps_all.set(True)
    try:
        yield
    finally:
        _keeps_all.reset(token)


def _never() -> bool:
    return False


@dataclass
class _Loop:
    """`iterate` takes the number of iterations done, and returns whether another follows."""

    heap: Heap
    iterate: Callable[[Any], Any]
    first: int = 0
    limit: Any = math.inf
    is_trial: bool = False

    def __post_init__(self) -> None:
        self.forms = Forms()
        self.entries: dict[Place, Any] = {}

    def traced(self) -> Block:
        if self.is_trial and self.heap.streams.iterators:
            raise refusal("the loop may advance an iterator, which could not be put back")

        def run(running: Any, done: Any, *state: Any) -> Any:
            self.entries = self.forms.assign(self.forms.named(state))
            bound = math.inf if is_traced(self.limit) else self.limit
            last = ranges.range_of(self.limit).high - 1
            count = as_integer(done, bound, natural=True)
            ranges.within(count, ranges.Range(self.first, last, is_pythons=True))
            count = as_static(count) if self.is_trial else count
            more = within(running, partial(self.iterate, count), is_trial=self.is_trial)
            failed = current().failed.cell_contents
            # With an index that is clamped in place of an error, it might never end.
            may_hang = current().checks and is_traced(more) and is_traced(failed)
            return more & ~failed if may_hang else more

        return traced(self.heap, run, True, 0, *(slot.example for slot in self.forms.slots))

    def settled(self, block: Block) -> Block:
        """Trace it until what it carries stays the same: an integer may become a float."""
        for _ in range(_MOST_ROUNDS):
            options = {
                place: [place.before, self.entries.get(place, place.before), block.value(place)]
                for place in self.entries | block.changes
            }
            forms = Forms.of(options, repeats=True)
            if forms == self.forms:
                return block
            self.forms = forms
            block = self.traced()
        raise refusal("the variables of this loop never settle on their types")

    def emit(self, block: Block, again: Any) -> None:
        forms = self.forms
        # Under vmap, the members that a block is not for run it too, and might never leave.
        wanted = [level.predicate for level in current().levels]

        def step(running: Any, done: Any, state: list[Any]) -> tuple[Any, Any, list[Any]]:
            now = block.replay(running, done, *state)
            more = jnp.asarray(now(block.result))
            return (
                more if self.limit is math.inf else more & (done + 1 < self.limit),
                done + 1,
                forms.named(forms.filled(block.value, now)),
            )

        start = forms.filled(lambda place: place.before)
        runs_once = again is True and not is_traced(self.limit) and self.first < self.limit
        if again is True and block.result is True and isinstance(self.limit, int):
            iterations = self.limit - self.first
            (_, state), _ = lax.scan(
                lambda s, _: (step(True, *s)[1:], None), (self.first, start), length=iterations
            )
        else:
            again = jnp.asarray(again) & (self.limit is math.inf or self.first < self.limit)
            again = reduce(jnp.logical_and, wanted, again)
            *_, state = lax.while_loop(
                lambda s: s[0], lambda s: step(*s), (again, self.first, start)
            )
            forms = forms.by_the_data()
        values = forms.assign(forms.named(state))
        if runs_once:
            forms.without_doubt(block.value, values)

    def run(self, again: Any) -> None:
        self.emit(self.settled(self.traced()), again)


def _tried(body: Any, attempt: Callable[[], bool]) -> bool | None:
    """Whether `attempt` made the loop, or None if it raised."""
    session, code = current(), getattr(body, "__code__", None) or _never.__code__
    if not session.rolls or session.failed_trials[code] >= _MOST_FAILED_TRIALS:
        return False
    before, made = (list(session.frozen), session.failure, session.needs), None
    try:
        made = attempt()
    except ConversionError:
        session.failed_trials[code] += isinstance(body, FunctionType)
    if not made:
        session.frozen, session.failure, session.needs = before
    session.has_rolled |= bool(made)
    return made


def while_loop(test: Thunk, body: Thunk, stop: Thunk = _never) -> None:
    def goes_on() -> Any:
        return both(negation(stop()), test)

    def iterate(_: Any) -> Any:
        body()
        return goes_on()

    def whole() -> bool:
        """Its first test is static. If its second is not, no iteration has to be peeled."""
        loop = _Loop(Heap(test, body, stop), iterate, is_trial=True)
        if not is_traced((block := loop.traced()).result):
            return False
        loop.emit(loop.settled(block), True)
        return True

    statement, again = here(), goes_on()
    with from_iteration(statement, 0):
        if again is True and _tried(body, whole):
            return
    done = 0
    while again is True:
        with in_iteration(statement, done):
            again, done = iterate(None), done + 1
    if is_traced(again):
        with using(current()), from_iteration(statement, done):
            _Loop(Heap(test, body, stop), iterate).run(again)


def for_loop(iterable: Any, body: Callable[[Any], None], stop: Thunk = _never, *roots: Any) -> None:
    """`body` reaches `roots`, and its closure."""
    statement, rows = here(), rows_of(iterable)

    def loop(rows: Rows, first: int, *, is_trial: bool) -> _Loop:
        def iterate(done: Any) -> Any:
            body(rows.item(done))
            return negation(stop())

        return _Loop(Heap(body, stop, iterable, *roots), iterate, first, rows.length, is_trial)

    if rows is not None and is_traced(rows.length):
        with using(current()), from_iteration(statement, 0):
            return loop(rows, 0, is_trial=False).run(True)
    stopped: Any = False
    guarded, kept, fewest = 0, None, 2 if _keeps_all.get() else _FEWEST_ITERATIONS
    for done, item in enumerate(iterable):
        # A first iteration may set up what the others need, so a failed trial is repeated after it.
        if rows and kept is None and done < 2 and rows.length - done >= fewest:
            trial = loop(rows, done, is_trial=True)
            with from_iteration(statement, done):
                if kept := _tried(body, partial(_rolled, trial, negation(stopped))):
                    return None
        if not is_traced(stopped):
            with in_iteration(statement, done):
                body(item)
        elif rows and rows.length - done > _MOST_GUARDED_ITERATIONS:
            with using(current()), from_iteration(statement, done):
                return loop(rows, done, is_trial=False).run(negation(stopped))
        elif (guarded := guarded + 1) > _MOST_GUARDED_ITERATIONS:
            raise refusal(
                "a traced test ends this loop, and its iterator goes on and on. Loop over a range "
                "or an array, or use while"
            )
        else:
            with in_iteration(statement, done):
                choose(stopped, lambda: None, partial(body, item), stop, *roots)
        if (stopped := stop()) is True:
            break
    return None


def _rolled(loop: _Loop, again: Any) -> bool:
    """Keep a loop of a static length as a loop, if that is worth while."""
    roundings, iterations = current().roundings, loop.limit - loop.first
    block = loop.traced()
    jaxpr, consts = compat.open_jaxpr(block.jaxpr)
    is_long = iterations >= _MANY_ITERATIONS or iterations * _size(jaxpr) >= _MANY_OPERATIONS
    is_long |= _keeps_all.get()
    if block.result is False or not (is_long or current().levels or is_traced(block.result)):
        return False
    block = loop.settled(block)
    can_unroll = block.result is True and iterations * _size(jaxpr) <= _MOST_UNROLLED
    if can_unroll and current().roundings > roundings and not _keeps_all.get():
        # Python is more exact, and the repeated code is rolled up again with its numbers as data.
        return False
    inputs = [*compat.open_jaxpr(block.jaxpr)[1], *consts, again]
    inputs += loop.forms.contents(lambda place: place.before)
    if not any(map(is_traced, inputs)):
        # It is all Python's own arithmetic, whose results the program may need as numbers.
        return False
    loop.emit(block, again)
    return True


def _size(jaxpr: core.Jaxpr) -> int:
    return sum(
        _WEIGHTS.get(eqn.primitive.name, 1) + sum(map(_size, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
