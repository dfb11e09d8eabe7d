"""Fitting a program that takes its data as parameters to the numbers in them.

The passes on data run again for each set of data, and see it as constants. What they compute is
then made parameters too. The code that is left is the same for most data of the same shapes. It is
compared whole, so no choice that some numbers led to is ever kept for others.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from workbench import compat
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.keys import Outline
from workbench.compiler.ir.nodes import Opaque, Region, Spliced, Type, Value
from workbench.compiler.pipeline.compilation import Compilation
from workbench.compiler.rewrite import Phase

#: The calls that summaries make, which take any operands. The first has 64-bit types inside.
_WIDE, _CALLS = "in_64_bits", ("in_64_bits", "recomputed")
_WORD = np.dtype(np.uint32)


class Analysed:
    """A compilation that has come as far as the passes on data. Its first `count` take the data."""

    def __init__(self, compilation: Compilation, count: int) -> None:
        self.compilation, self.count = compilation, count
        ops, results = list(compilation.body.walk()), compilation.body.results
        used = (*results, *(x for op in ops for y in op.regions for x in y.results))
        self.constants = {x for x in (*used, *(x for op in ops for x in op.args)) if x.is_const}
        #: A summary has the program's own numbers too, in a wider type.
        self.numbers = {0, 1, -1, *(x.const.item() for x in self.constants if _is_number(x))}
        self.functions = {op.apply for op in ops if isinstance(op, Opaque)}


def _is_number(x: Value) -> bool:
    return foldable(x) and not x.shape


class Specialised:
    """The program for these data. Any other with the same `key` differs only in its `stored`."""

    def __init__(
        self,
        analysed: Analysed,
        data: Sequence[Any],
        phases: Sequence[Phase],
        *,
        pads_tables: bool = False,
    ) -> None:
        self._analysed, body, b = analysed, analysed.compilation.body, Builder(verbatim=True)
        self._compilation = compilation = analysed.compilation.fork(analysed.compilation.config)
        compilation.context.pads_tables = pads_tables
        # They are not folded, however small, so that the code depends on few of their values.
        self._data = [Value(x.type, const=y) for x, y in zip(body.params, data, strict=False)]
        params = [x.fresh() for x in body.params[analysed.count :]]
        compilation.body = b.finish(params, b.inline(body, [*self._data, *params]))
        #: Whether the passes on data found anything to do.
        self.is_changed = compilation.apply(phases)
        outline = Outline(compilation.body, self._varies, _CALLS, analysed.functions)
        given = {x: k for k, x in enumerate(self._data)}
        self._constants = list(outline.constants)
        #: The positions of the data that the code still reads.
        self.read = sorted(given[x] for x in self._constants if x in given)
        self._stored = [x for x in self._constants if x not in given]
        self.key: Hashable = outline.key, tuple(map(given.get, self._constants))

    def _varies(self, x: Value) -> bool:
        if x in self._analysed.constants:
            return False
        number = uniform(x)
        return number is None or number.item() not in self._analysed.numbers

    @property
    def stored(self) -> list[Any]:
        """What was computed from the data. JAX would narrow a wide array, so that is its words."""
        return [_words(x.const) if _is_wide(x) else x.const for x in self._stored]

    def general(self, kept: Sequence[int]) -> Compilation:
        """It takes these of the data, then the `stored`, and then the arguments. It holds neither.

        The program is changed in place, so this is the last use of the object.
        """
        body, constants = self._compilation.body, [*(self._data[k] for k in kept), *self._stored]
        params = {x: Value(_passed(x), name=x.name) for x in constants}
        _parametrise(body, params)
        body.params = [*params.values(), *body.params]
        return self._compilation


def _is_wide(x: Value) -> bool:
    return x.type.is_plain and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype


def _words(array: Any) -> Any:
    return np.ascontiguousarray(array).view(_WORD).reshape(*np.shape(array), 2)


def _passed(x: Value) -> Type:
    return Type((*x.shape, 2), _WORD) if _is_wide(x) else x.type


def _parametrise(region: Region, env: dict[Value, Value]) -> None:
    """Put what `env` has in place of each constant."""

    def put(x: Value) -> Value:
        if env.get(x, x).type != x.type:
            raise ValueError(f"a constant of the type {x.type} is used outside a summary")
        return env.get(x, x)

    for op in region.ops:
        op.args = list(map(put, op.args))
        if not isinstance(op, Spliced):
            for inner in op.regions:
                _parametrise(inner, env)
        elif op.kind in _CALLS:
            _pass_into(op, env)
    region.results = list(map(put, region.results))


def _pass_into(call: Spliced, env: dict[Value, Value]) -> None:
    """A call closes over nothing, so it gets further operands."""
    (code,), b = call.regions, Builder()
    used = Outline(code, env.__contains__, _CALLS).constants
    inner = {x: env[x].fresh() for x in used}
    call.args += [env[x] for x in used]
    code.params = [*code.params, *inner.values()]
    for x in (x for x in used if call.kind == _WIDE and inner[x].type != x.type):
        inner[x] = _from_words(b, inner[x], x.dtype)
    _parametrise(code, inner)
    code.ops = [*b.ops, *code.ops]


def _from_words(b: Builder, words: Value, dtype: Any) -> Value:
    with jax.enable_x64(True), compat.outside_any_trace():
        return trace_into(b, lambda x: [lax.bitcast_convert_type(x, dtype)], [words])[0]
