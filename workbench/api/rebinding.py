"""Calling a bound function by an executable that it shares with others of the same shapes.

The function is traced for a template, which takes the data as arguments. Where the trace is seen
not to depend on their values, it is kept for the next data too.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench import compat
from workbench.api import carrying, launch
from workbench.api.abstracting import Data, without_tracers
from workbench.api.calls import unbound
from workbench.api.data import WithData
from workbench.api.templates import Template, Way, template_for
from workbench.api.traced import Traced, trace
from workbench.compiler.cost import target
from workbench.compiler.frontend.limits import obstacle_in
from workbench.compiler.ir.keys import Recent
from workbench.compiler.passes import order
from workbench.compiler.pipeline.compilation import is_observed
from workbench.config import Config

_MOST_SIGNATURES, _MOST_TRACES = 1024, 32
#: A trace is kept only if the arrays that its function reads from around it take no more bytes.
_MOST_BYTES_KEPT = 2**20


def can_share(config: Config) -> bool:
    """Sites are named, and a config is tuned, with the data as constants."""
    is_sited = any("@" in key for key in config.decisions)
    return config.program is None and not is_sited and not config.decides(order.COARSEN.name)


class _Found(NamedTuple):
    """The template's data are the `constants`, and then these `picks` of the bound arrays."""

    traced: Traced
    template: Template
    constants: list[Any]
    picks: list[int]


#: A function whose trace needs the values of its data has False.
_traces = Recent[_Found | bool](_MOST_TRACES)


@dataclass
class Plan:
    """How to make the calls of one signature."""

    traced: Traced
    _template: Template
    _data: Sequence[Any]

    @cached_property
    def fitted(self) -> tuple[launch.Jitted, list[Any]] | None:
        """None after a failure, which the function's own compilation will meet and report."""
        try:
            return self._template.fitted(self._data)
        except Exception:
            return None
        finally:
            self._data = ()


class Plans:
    """Those of one bound function. `guarded` is told of the trace behind each."""

    def __init__(self, f: WithData, way: Way, guarded: Callable[[Traced], None]) -> None:
        self._f, self._way, self._guarded = f, way, guarded
        self._plans: dict[Hashable, Plan | None] = {}

    def of(self, arguments: tuple[Any, Any, Any]) -> Plan | None:
        """None if the call is to be compiled by itself, with the data as constants."""
        if carrying.current_offer() or not (settings := compat.trace_settings()):
            return None
        leaves, tree = jax.tree.flatten(arguments)
        try:
            signature = tree, settings, *map(jax.typeof, leaves)
            return self._plans[signature]
        except (TypeError, OverflowError):
            return None
        except KeyError:
            pass
        if len(self._plans) > _MOST_SIGNATURES:
            self._plans.clear()
        # One that is watched is recorded from its start.
        plan = None if is_observed() else self._planned(signature, *arguments[:2])
        self._plans[signature] = plan
        if plan is not None:
            self._guarded(plan.traced)
        return plan

    def _planned(self, signature: Hashable, args: Any, kwargs: Any) -> Plan | None:
        data, signature = Data(self._f), (signature, target.current(), order.current())
        try:
            found = self._found(data, signature, args, kwargs)
        except Exception:
            # The function's own compilation will meet the same fault, and report it.
            return None
        if found is None:
            return None
        types = found.template.traced.jaxpr.in_avals[len(found.constants) :]
        picked = map(_as_traced, (data.arrays[k] for k in found.picks), types)
        return Plan(found.traced, found.template, [*found.constants, *picked])

    def _found(self, data: Data, signature: Hashable, args: Any, kwargs: Any) -> _Found | None:
        key, way = (self._way.key, data.key, signature), self._way
        known = _traces.get(key) if data.key else False
        if isinstance(known, _Found) and not known.traced.guards.changed():
            return known
        varied = way.positions(args) if way.positions else ()
        is_needed = known is False or data.has_numpy
        concrete = self._concrete(args, kwargs, varied) if is_needed else None
        abstract = None if known is False else data.traced(args, kwargs, varied)
        if abstract and concrete and not data.is_faithful(abstract[0], concrete):
            abstract = None
        traced, picks = abstract or (concrete or self._concrete(args, kwargs, varied), [])
        has_refs = any(isinstance(x, jax.Ref) for _, x in compat.constants_of(traced.jaxpr))
        is_plain = all(isinstance(x, jax.core.ShapedArray) for x in traced.jaxpr.in_avals)
        if (
            len(traced.closure) > len(picks)
            or has_refs
            or not is_plain
            or obstacle_in(traced.jaxpr)
        ):
            return None
        origin = getattr(unbound(self._f), "__code__", None), signature
        template, constants = template_for(
            traced, way, origin, args, () if abstract else data.lengths
        )
        found = _Found(traced, template, constants, picks)
        if data.key and _bytes_read(traced, constants if abstract else ()) <= _MOST_BYTES_KEPT:
            _traces.put(key, found if abstract else False)
        return found

    def _concrete(self, args: Any, kwargs: Any, varied: Any) -> Traced:
        found: list[Traced] = []
        jax.eval_shape(lambda x, y: found.append(trace(self._f, x, y, varied)), args, kwargs)
        return without_tracers(traced := found.pop(), traced.guards)


def _as_traced(array: Any, aval: Any) -> Any:
    with np.errstate(over="ignore"):
        return array if isinstance(array, jax.Array) else np.asarray(array, aval.dtype)


def _bytes_read(traced: Traced, constants: Sequence[Any]) -> int:
    held = [x for guard in traced.guards.by_key.values() for x in guard[2:]]
    sizes = (len(x) if isinstance(x, bytes) else _nbytes(x) for x in (*held, *constants))
    return sum(sizes)


def _nbytes(x: Any) -> int:
    return int(x.nbytes) if isinstance(x, np.ndarray | jax.Array) and compat.is_readable(x) else 0
