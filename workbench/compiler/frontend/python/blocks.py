"""Tracing a block of Python once, undoing what it changed, and joining the outcomes."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import get_opaque_trace_state

from workbench import compat
from workbench.compiler.frontend.python.checks import Unsure, is_carried
from workbench.compiler.frontend.python.faults import diagnosed
from workbench.compiler.frontend.python.floats import with_all_digits
from workbench.compiler.frontend.python.heap import Heap
from workbench.compiler.frontend.python.holders import UNBOUND, Globals, Lost, Place, Variable
from workbench.compiler.frontend.python.integers import is_traced
from workbench.compiler.frontend.python.jumps import PREFIX
from workbench.compiler.frontend.python.session import (
    ConversionError,
    Level,
    current,
    here,
    refusal,
)
from workbench.compiler.frontend.python.streams import Draws
from workbench.compiler.frontend.python.templates import (
    Mismatch,
    Same,
    Slot,
    Template,
    built,
    contents,
    joined,
    joined_if_set,
    references,
    slots,
    with_slots,
)
from workbench.compiler.frontend.variables import NAME_MARK


@dataclass(frozen=True)
class Block:
    """A block as a jaxpr, and the values that it left, which hold the jaxpr's `tracers`."""

    jaxpr: Any
    changes: dict[Place, Any]
    result: Any
    tracers: list[Any]
    #: The identities of the objects that it made, and left in one place only.
    private: set[int]

    def value(self, place: Place) -> Any:
        return self.changes.get(place, place.before)

    def replay(self, *args: Any) -> Callable[[Any], Any]:
        """Run it. Returns a function from what it left in a slot to what that is now."""
        outputs = jax.core.eval_jaxpr(*compat.open_jaxpr(self.jaxpr), *args)
        now = dict(zip(map(id, self.tracers), outputs, strict=True))
        return lambda value: now.get(id(value), value)


def traced(heap: Heap, run: Callable[..., Any], *examples: Any) -> Block:
    """What `run` does with tracers like `examples`. The heap is left as it was."""
    outcome: list[Any] = []
    session = current()
    carrying, carries_checks = session.carrying, is_carried()
    # One from outside the call may be another thread's too, and is watched over the whole call.
    draws = Draws([x for x in heap.streams.generators if id(x) not in session.streams])

    def block(*args: Any) -> list[Any]:
        session.carrying = get_opaque_trace_state() if carries_checks else None
        result = run(*args)
        changes = heap.changes()
        counts = Counter[int]()
        left = list(references([result, *changes.values()], counts))
        private = {key for key, n in counts.items() if n == 1 and key not in heap.holders}
        left += [double for x in left if (double := with_all_digits(x)) is not x]
        outcome[:] = changes, result, list(filter(is_traced, left)), private
        return list(outcome[2])

    try:
        with heap.arrays_locked():
            jaxpr = jax.make_jaxpr(block)(*examples)
        check_frozen()
        heap.streams.check()
        if draws:
            raise refusal(
                "this block would draw once, while tracing, and not each time that it runs. Draw "
                "beforehand into an array, or use jax.random with a key"
            )
    except Exception as error:
        found = diagnosed(error, is_conditional=True)
        assert found is not None
        raise found from found.__cause__
    finally:
        session.carrying = carrying
        heap.restore()
        draws.undo()
        for holder, _ in session.frozen:
            holder.before = holder.read()
    return Block(jaxpr, *outcome)


def within(predicate: Any, run: Callable[[], Any], *, is_trial: bool = False) -> Any:
    """`run()`, as a block that counts only if `predicate` holds."""
    levels = current().levels
    levels.append(Level(predicate, is_trial))
    try:
        return run()
    finally:
        levels.pop()


def check_frozen() -> None:
    for holder, where in current().frozen:
        if holder.changes():
            kind = type(holder.thing).__name__
            raise ConversionError(
                f"a traced test chooses a {kind} here, and it is changed afterwards. Change a copy "
                "of it instead, or set its elements under the test",
                where,
            )


class Forms(dict[Place, Template]):
    """The form of each place that some blocks change."""

    @classmethod
    def of(
        cls,
        options: Mapping[Place, Sequence[Any]],
        *,
        repeats: bool = False,
        private: Collection[int] = (),
    ) -> "Forms":
        return cls(
            {place: _form(place, values, repeats, private) for place, values in options.items()}
        )

    @property
    def slots(self) -> list[Slot]:
        return [slot for template in self.values() for slot in slots(template)]

    def by_the_data(self) -> "Forms":
        """The same, where traced data decide what the slots hold."""
        return Forms({place: with_slots(form, is_static=False) for place, form in self.items()})

    def without_doubt(self, value_of: Callable[[Place], Any], values: dict[Place, Any]) -> None:
        """Of these assigned `values`, those that `value_of` is sure to give are sure to be set."""
        for place, value in values.items():
            own = value_of(place)
            if type(value) is Unsure and own is not UNBOUND and type(own) is not Unsure:
                place.holder.write(place.key, value.value)

    def contents(self, value_of: Callable[[Place], Any]) -> list[Any]:
        return [x for place, form in self.items() for x in contents(form, value_of(place))]

    def filled(
        self, value_of: Callable[[Place], Any], now: Callable[[Any], Any] = lambda x: x
    ) -> list[Any]:
        """An array for each slot."""
        found = self.contents(value_of)
        return [slot.filled(x, now) for slot, x in zip(self.slots, found, strict=True)]

    def named(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays in the slots, marked so that the IR has the user's names for them."""
        names = [str(place).removeprefix(PREFIX) for place in self for _ in slots(self[place])]
        return [checkpoint_name(x, NAME_MARK + n) for x, n in zip(arrays, names, strict=True)]

    def assign(self, arrays: Sequence[Any]) -> dict[Place, Any]:
        """Put these arrays in the slots, and the values in their places."""
        each = iter(arrays)
        values = {place: built(template, each) for place, template in self.items()}
        for place, value in values.items():
            place.holder.write(place.key, value)
        return values


def _form(place: Place, values: Sequence[Any], repeats: bool, private: Collection[int]) -> Template:
    holder, where = place.holder, "loop" if repeats else "branch"
    if isinstance(holder, Globals) or id(holder.thing) in current().outside:
        raise refusal(
            f"{place} outlives the call, and is changed under a traced test. Keep it in a local "
            "variable, and return it"
        )
    is_variable = isinstance(holder, Variable)
    if not is_variable and len({value is UNBOUND for value in values}) > 1:
        raise refusal(
            f"the size of {holder.name or 'a container'} depends on this traced {where}. Keep a "
            "running total, or fill an array of a fixed size with x = x.at[i].set(v)"
        )
    if lost := next((value for value in values if isinstance(value, Lost)), None):
        return Same(lost)
    is_unsure = any(value is UNBOUND or type(value) is Unsure for value in values)
    try:
        if is_unsure and holder.name and not holder.name.startswith(PREFIX):
            return joined_if_set(values, repeats=repeats, private=private)
        return joined(values, repeats=repeats, private=private)
    except Mismatch as problem:
        if not is_variable:
            raise refusal(f"{place} {problem}") from None
        return Same(Lost(holder.name, str(problem), here()))
