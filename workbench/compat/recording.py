"""Recording the operations that code performs, while it runs as it would have anyway.

`jax.make_jaxpr` would hand the code tracers of its own, which must not outlive the call. A tape has
none. It passes each operation on to the trace that was current, and knows tracers by identity. One
that it did not see being made is an input, so an operation that it misses costs only speed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from workbench.compat.jaxprs import classic_primitives, is_jax_own
from workbench.compat.private import private


class _Step(NamedTuple):
    apply: Callable[..., Sequence[Any]]
    operands: Sequence[Any]
    results: Sequence[Any]
    place: Any


def here() -> Any:
    """The place in the source that an operation would get now."""
    return source_info_util.current().traceback


def as_if_at(place: Any) -> AbstractContextManager[Any]:
    """Within this, operations get that place, if it is not None."""
    context: AbstractContextManager[Any] = source_info_util.user_context(place)
    return context


def frame_at(place: Any) -> Any:
    """Its innermost frame that is the user's, or None."""
    return private("jax._src.source_info_util.user_frame", lambda _: None)(place)


class _NoContext:
    manager = nullcontext()


def _traced(values: Sequence[Any]) -> dict[int, Any]:
    return {id(x): x for x in values if isinstance(x, jax.core.Tracer)}


class Tape:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        #: By its identity, the step that made each tracer, or None if it came from outside.
        self._origins: dict[int, int | None] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with core.take_current_trace() as parent:
            recorder: Any = _Recorder(parent, self._add)
        with core.set_current_trace(recorder), classic_primitives():
            yield

    def _add(self, step: _Step) -> None:
        # An operation may return a tracer that exists already, so only the first mention counts.
        for key in _traced(step.operands):
            self._origins.setdefault(key, None)
        for key in _traced(step.results):
            self._origins.setdefault(key, len(self._steps))
        self._steps.append(step)

    def program(self, results: Sequence[Any], given: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A closed jaxpr that computes `results`, and the tracers that it takes.

        Those that are `given` come first. They are taken as they are, and not computed again.
        """
        origins = self._origins | dict.fromkeys(_traced(given))
        needed, inputs, waiting = set[int](), _traced(given), _traced(results)
        while waiting:
            key, tracer = waiting.popitem()
            if (origin := origins.get(key)) is None:
                inputs[key] = tracer
            elif origin not in needed:
                needed.add(origin)
                waiting |= _traced(self._steps[origin].operands)

        def replay(*values: Any) -> list[Any]:
            known = dict(zip(inputs, values, strict=True))
            for k in sorted(needed):
                apply, operands, originals, place = self._steps[k]
                with as_if_at(place):
                    copies = apply(*(known.get(id(x), x) for x in operands))
                pairs = zip(map(id, originals), copies, strict=True)
                known.update((key, x) for key, x in pairs if origins.get(key) == k)
            return [known.get(id(x), x) for x in results]

        with classic_primitives():
            return jax.make_jaxpr(replay)(*inputs.values()), list(inputs.values())


class _Recorder:
    """It stands in for JAX's current trace, which gets all that is not defined here."""

    def __init__(self, parent: Any, add: Callable[[_Step], None]) -> None:
        self.parent_trace, self._add = parent, add

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        # It has the settings that a `with` around this operation may have changed.
        context = private("jax._src.core.JaxprEqnContext", _NoContext)()

        def listed(results: Any) -> Any:
            return results if primitive.multiple_results else [results]

        def apply(*values: Any) -> Any:
            with context.manager:
                return listed(primitive.bind(*values, **params))

        results = self.parent_trace.process_primitive(primitive, operands, dict(params))
        self._add(_Step(apply, tuple(operands), tuple(listed(results)), here()))
        return results

    def process_custom_jvp_call(
        self, primitive: Any, function: Any, rule: Any, operands: Any, /, **params: Any
    ) -> Any:
        """Only JAX's own are recorded, since another's rule may close over tracers."""

        def call(trace: Any, values: Any) -> Any:
            return trace.process_custom_jvp_call(primitive, function, rule, values, **params)

        def apply(*values: Any) -> Any:
            # A wrapped function refuses a second call while it holds what the first found out.
            for store in function.stores:
                if store is not None:
                    store.reset()
            with core.take_current_trace() as trace:
                return call(trace, values)

        results = call(self.parent_trace, operands)
        if is_jax_own(function) and is_jax_own(rule):
            self._add(_Step(apply, tuple(operands), tuple(results), here()))
        return results

    def stage_value(self, value: Any) -> Any:
        result = self.parent_trace.stage_value(value)
        self._add(_Step(lambda x: [x], [value], [result], None))
        return result
