"""A bound function's code, analysed and compiled once for all data of the same shapes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api import launch
from workbench.api.calls import has_wrappers
from workbench.api.guards.checks import Guards
from workbench.api.statics import Static
from workbench.api.traced import Traced, typed_like
from workbench.compiler.cost import estimate
from workbench.compiler.frontend.primitives import strong
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.keys import Recent
from workbench.compiler.ir.nodes import Value
from workbench.compiler.passes import order
from workbench.compiler.passes.data.summaries.known import FEWEST_DATA
from workbench.compiler.pipeline.compilation import Compilation
from workbench.compiler.pipeline.operands import Operands
from workbench.compiler.pipeline.specialising import Analysed, Specialised
from workbench.compiler.rewrite.driver import settled
from workbench.config import Config
from workbench.runtime.tangents import is_real

_MOST_TEMPLATES, _MOST_EXECUTABLES = 32, 16
_SAMPLED = 256
#: After this many executables, a gradient that takes under so many seconds keeps its rows.
_RESTLESS, _QUICK = 4, 500e-6


class Way(NamedTuple):
    """What is made of a traced function. It refers neither to the function nor to its data."""

    key: Hashable
    name: str
    config: Config
    #: From the arguments, the positions of those that are differentiated; None if any may be.
    positions: Callable[[Any], set[int]] | None
    #: From a `Traced` and the wrapped arguments and keywords, the wrapped results.
    staged: Callable[[Traced, Any, Any], Any]


@dataclass(frozen=True)
class _Prepared(Traced):
    """Its `closure` is the data and what was computed from them, and its value is simplified."""

    analysed: Compilation
    is_branching: bool

    @property
    def has_control_flow(self) -> bool:
        return self.is_branching

    def simplify(self, compilation: Compilation, active: Sequence[bool], *, alone: bool) -> None:
        vars(compilation).update(vars(self.analysed.fork(compilation.config)))
        body, b = compilation.body, Builder(verbatim=True)
        params = [x.fresh() for x in body.params]
        for k, (param, flag) in enumerate(zip(params, active, strict=True)):
            param.active = flag and k >= len(self.closure)
        compilation.body = settled(b.finish(params, b.inline(body, params)), compilation.context)


class _Executable:
    """It takes the arguments, the keywords, and then the `operands` of the `kept` data.

    It gives the wrapped results, and whether they hold any wrapper.
    """

    def __init__(self, template: "Template", specialised: Specialised) -> None:
        traced, way, count = template.traced, template.way, template.count
        # `checkify` is shown the user's own code, which reads all the data.
        self.kept = list(range(count)) if traced.has_control_flow else specialised.read
        compilation = specialised.general(self.kept)
        compilation.body = settled(compilation.body, compilation.context)
        compilation.simplify(order.after_data(compilation.pipeline))
        given = len(compilation.body.params) - len(traced.names) + count
        self.operands = Operands(compilation.body, given, count * traced.has_control_flow)
        compilation.body = settled(self.operands.body, compilation.context)
        size = self.operands.count
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in compilation.body.params[:size]]

        def plain(closure: list[Any], leaves: list[Any]) -> Any:
            if traced.has_control_flow:
                return jaxpr_as_fun(traced.jaxpr)(*closure[:count], *leaves)
            code = compilation.fork(way.config).finish(derivative=False).load()
            return typed_like(traced.jaxpr, code(*closure, *map(strong, leaves)))

        with compat.classic_primitives():
            jaxpr = jax.make_jaxpr(plain)(types, traced.jaxpr.in_avals[count:])
        own: dict[str, Any] = {x.name: getattr(traced, x.name) for x in fields(traced)} | {
            "jaxpr": jaxpr,
            "names": [*["data"] * size, *traced.names[count:]],
            "positions": [*[None] * size, *traced.positions[count:]],
        }
        prepared = _Prepared(**own, analysed=compilation, is_branching=traced.has_control_flow)

        def named(args: Any, kwargs: Any, closure: list[Any]) -> Any:
            results = way.staged(replace(prepared, closure=closure), args, kwargs)
            return results, Static(has_wrappers(results))

        named.__name__ = named.__qualname__ = way.name
        self.jitted = launch.Jitted(named, way.config)


class Template:
    """`traced` first takes `count` arrays of data. The `fixed` constants are in its code."""

    def __init__(
        self, traced: Traced, count: int, fixed: dict[int, Hashable], way: Way, args: Any
    ) -> None:
        self.traced, self.count, self.fixed, self.way = traced, count, fixed, way
        is_gradient, types = way.positions is not None, enumerate(traced.jaxpr.in_avals)
        real = [k >= count and is_real(x) for k, x in types]
        self._active = traced.active(way.positions(args)) if way.positions else real
        self._is_gradient, self._executables = is_gradient, Recent[_Executable](_MOST_EXECUTABLES)
        self._analysed: Analysed | None = None
        self._pads_tables, self._fittings = False, 0
        #: By their `_traits`, the executable for data on which the passes have nothing to do.
        self._unchanged = Recent[_Executable](_MOST_EXECUTABLES)

    def _analysis(self, data: Sequence[Any]) -> Analysed:
        compilation, traced = Compilation.start(self.way.name, self.way.config), self.traced
        names = [*(f"bound_{k}" for k in range(self.count)), *traced.names[self.count :]]
        compilation.capture(traced.jaxpr, names, self._active, alone=self._is_gradient)
        params = zip(compilation.body.params, data, strict=False)
        compilation.context.samples = {x.name: Value(x.type, const=y) for x, y in params}
        compilation.apply(order.before_data(compilation.pipeline))
        compilation.context.samples = {}
        return Analysed(compilation, self.count)

    def fitted(self, data: Sequence[Any]) -> tuple[launch.Jitted, list[Any]]:
        """The executable for these data, and its last argument."""
        traits, stored, is_eager = tuple(map(_traits, data)), list[Any](), compat.is_top_level()
        with compat.classic_primitives(), compat.outside_any_trace():
            if (executable := self._unchanged.get(traits)) is None:
                analysed = self._analysed = self._analysed or self._analysis(data)
                is_plain = is_eager and self._is_restless(analysed.compilation)
                own = Specialised(analysed, data, ()) if is_plain else self._fit(analysed, data)
                stored, executable = own.stored, self._executables.get(own.key)
                executable = executable or self._executables.put(own.key, _Executable(self, own))
                if not (own.is_changed or stored or is_plain):
                    self._unchanged.put(traits, executable)
            arrays = executable.operands.of([*(data[k] for k in executable.kept), *stored])
            return executable.jitted, jax.device_put(arrays)

    def _fit(self, analysed: Analysed, data: Sequence[Any]) -> Specialised:
        """Padding costs each call a little, so it starts only when data need other code."""
        self._fittings += 1
        own = Specialised(analysed, data, [order.ON_DATA], pads_tables=self._pads_tables)
        if self._pads_tables or not self._executables or self._executables.get(own.key):
            return own
        self._pads_tables = True
        return Specialised(analysed, data, [order.ON_DATA], pads_tables=True)

    def _is_restless(self, compilation: Compilation) -> bool:
        """Whether most data have needed code of their own, which a fit is unlikely to repay."""
        if len(self._executables) < max(_RESTLESS, self._fittings / 2):
            return False
        return estimate.gradient(compilation.body.ops, compilation.context.target) < _QUICK


def _traits(array: Any) -> Hashable:
    """What most often decides whether data have a summary. A wrong guess costs only speed."""
    if np.size(array) < FEWEST_DATA or not compat.is_readable(array):
        return None
    if (array := np.asarray(array)).dtype.kind not in "fiu":
        return None
    low, high = array.min(), array.max()
    sample = array.flat[:: max(array.size // _SAMPLED, 1)]
    return np.isfinite(low) and np.isfinite(high), low > 0, 3 * len(np.unique(sample)) < len(sample)


_templates = Recent[Template](_MOST_TEMPLATES)


def template_for(
    traced: Traced, way: Way, origin: Hashable, args: Any, lengths: Collection[int]
) -> tuple[Template, list[Any]]:
    """One that is the same program; and the values of its data that come before the `closure`.

    A constant is taken for data if it is large or has one of these `lengths`, and otherwise once it
    has had another value in code of the same `origin`.
    """
    structure, constants = compat.Structure(), compat.constants_of(traced.jaxpr)
    key = way.key, origin, traced.results, structure.without_constants(traced.jaxpr)
    fixed = {
        k: structure.of(x)
        for k, (aval, x) in enumerate(constants)
        if aval.size < FEWEST_DATA and compat.is_readable(x)
        if not any(n in lengths for n in aval.shape[:1])
    }
    if (template := _templates.get(key)) is not None:
        fixed = {k: x for k, x in template.fixed.items() if fixed.get(k) == x}
    chosen = [k for k in range(len(constants)) if k not in fixed]
    if template is None or fixed != template.fixed:
        with compat.classic_primitives():
            jaxpr = compat.taking_constants(traced.jaxpr, chosen)
        general = replace(
            traced,
            jaxpr=jaxpr,
            closure=[],
            names=[*["data"] * len(chosen), *traced.names],
            positions=[*[None] * len(chosen), *traced.positions],
            outline=jaxpr,
            identifying=lambda: jaxpr,
            function=None,
            guards=Guards(),
        )
        template = Template(general, len(chosen) + len(traced.closure), fixed, way, args)
        if not structure.may_hold_data:
            _templates.put(key, template)
    return template, [_value(*constants[k]) for k in chosen]


def _value(aval: Any, x: Any) -> Any:
    """NumPy's is copied, since it may be an array that the user changes later."""
    with np.errstate(over="ignore"):
        return x if isinstance(x, jax.Array) else np.array(x, aval.dtype)
