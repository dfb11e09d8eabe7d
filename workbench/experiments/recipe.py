"""Python that makes a measured call again in another process, for a report to give.

It has the source of the user's functions, and their data, of which `stand_ins` rids it. Of a large
array it has only the shape and the range.
"""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import sympy

from workbench.api.data import WithData
from workbench.compiler.frontend import syntax
from workbench.compiler.frontend.python.source import codes_in, definition_of, is_library_module
from workbench.compiler.ir.expressions import literal, tuple_of
from workbench.compiler.passes import order
from workbench.compiler.rewrite.pipeline import Added
from workbench.extend.patterns import Identity
from workbench.extend.rules import Written

_LARGEST_WRITTEN, _MOST_PARTS = 256, 5000

#: What every recipe may use.
PRELUDE = '''\
import functools

import jax
import jax.numpy as jnp
import numpy as np
import sympy

import workbench as wb
from workbench.gallery import EXAMPLES

_rng = np.random.default_rng(0)


def stand_in(shape, dtype, low=None, high=None):
    """Made-up numbers in place of data that were left out. Put your own data in their place."""
    if jnp.issubdtype(dtype, jnp.inexact):
        low, high = (0.1, 0.9) if low is None else (low, high)
        return _rng.uniform(low, high, shape).astype(dtype)
    # As an index, a count or a divisor, 1 is nearly always valid.
    low, high = (1, 1) if low is None else (low, high)
    return _rng.integers(low, high, shape, endpoint=True).astype(dtype)
'''
_PUBLIC = "workbench", "workbench.extend"
_GIVEN = {"functools", "jax", "jnp", "np", "sympy", "wb", "EXAMPLES", "stand_in"}


class _Unwritable(Exception):
    pass


def recipe(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Statements, and then an expression for each of `parts`: None where there can be none."""
    writer, added = _Writer(), order.current().added
    passes = {x.added.name: writer.tried(partial(writer.added, x)) for x in added}
    for_passes = len(writer.lines)
    written = {name: writer.tried(partial(writer.source_of, x)) for name, x in parts.items()}
    return {"setup": writer.lines, "for_passes": for_passes, "passes": passes, "parts": written}


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._bound: dict[str, Any] = {}
        self._parts = 0

    def tried(self, write: Callable[[], str]) -> str | None:
        """A recipe is never worth a measurement, so whatever goes wrong only leaves a gap."""
        lines, bound, self._parts = list(self.lines), dict(self._bound), 0
        try:
            return write()
        except Exception:
            self.lines, self._bound = lines, bound
            return None

    def added(self, added: Added) -> str:
        each, after = added
        if isinstance(rule := each.origin, Identity):
            sides = ", ".join(self.source_of(x) for x in (rule.before, rule.after))
            return f"wb.extend.identity({each.name!r}, {sides}, default={rule.default})"
        if isinstance(rule, Written):
            decorator = f"wb.extend.rewrite({rule.statement!r}, default={rule.default})"
            return f"{decorator}({self.source_of(rule.match)})"
        return f"wb.extend.register({self.source_of(each)}, after={after!r})"

    def source_of(self, x: Any) -> str:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise _Unwritable
        if type(x) is float and not np.isfinite(x):
            return f"float('{x}')"
        if x is None or type(x) in (bool, int, float, complex, str, range, slice):
            return repr(x)
        if isinstance(x, np.ndarray | np.generic | jax.Array):
            return _array(x)
        if type(x) in (tuple, list):
            items = list(map(self.source_of, x))
            return tuple_of(items) if type(x) is tuple else f"[{', '.join(items)}]"
        if type(x) is dict:
            return f"{{{', '.join(f'{self.source_of(k)}: {self.source_of(x[k])}' for k in x)}}}"
        if type(x) is partial:
            return self._call("functools.partial", (x.func, *x.args), x.keywords)
        if isinstance(x, WithData):
            return self._call("wb.bind", (x.func,), x.keywords)
        if isinstance(x, tuple):
            return self._call(self.source_of(type(x)), x, {})
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            own = {each.name: getattr(x, each.name) for each in dataclasses.fields(x)}
            return self._call(self.source_of(type(x)), (), own)
        # Printed plainly, a symbol such as gamma would be read back as SymPy's function.
        return f"sympy.S({sympy.srepr(x)!r})" if isinstance(x, sympy.Expr) else self._named(x)

    def _call(self, function: str, args: Any, keywords: Mapping[str, Any]) -> str:
        own = (f"{key}={self.source_of(x)}" for key, x in keywords.items())
        return f"{function}({', '.join([*map(self.source_of, args), *own])})"

    def _named(self, x: Any) -> str:
        """A function or a class."""
        name, home = x.__name__, x.__module__
        # A log outlives the places where our functions are defined, and not their public names.
        home = next((m for m in _PUBLIC if vars(sys.modules[m]).get(name) is x), home)
        is_ours = home.partition(".")[0] == "workbench" or is_library_module(home)
        if is_ours and getattr(sys.modules[home], name, None) is x:
            return self._bind(name, x, lambda: f"from {home} import {name}")
        if name == "<lambda>":
            return f"({self._source(x)})"
        return self._bind(name, x, lambda: self._source(x))

    def _bind(self, name: str, x: Any, statement: Callable[[], str]) -> str:
        if name not in self._bound:
            is_given = isinstance(x, ModuleType) or name == "EXAMPLES"
            if name in _GIVEN and not is_given:
                raise _Unwritable
            self._bound[name] = x
            if name not in _GIVEN:
                text = statement()
                self.lines.append(text)
        elif self._bound[name] is not x:
            raise _Unwritable
        return name

    def _source(self, x: Any) -> str:
        """Its definition, after those of the names that it uses."""
        if isinstance(x, type):
            node: Any = syntax.parse(inspect.cleandoc("\n" + inspect.getsource(x))).body[0]
            scope = vars(sys.modules[x.__module__])
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        else:
            node, scope, names = self._function(x)
        for name in sorted(names & scope.keys()):
            self._define(name, scope[name])
        return ast.unparse(node)

    def _function(self, x: Any) -> tuple[Any, dict[str, Any], set[str]]:
        inner = inspect.unwrap(x)
        # A custom rule is given by a statement of its own.
        is_plain = isinstance(inner, FunctionType) and not isinstance(
            x, jax.custom_jvp | jax.custom_vjp
        )
        node: Any = definition_of(inner.__code__) if is_plain else None
        if node is None or (inner is not x and not getattr(node, "decorator_list", None)):
            raise _Unwritable
        node.decorator_list, node.returns = node.decorator_list if inner is not x else [], None
        for arg in (each for each in ast.walk(node.args) if isinstance(each, ast.arg)):
            arg.annotation = None
        keywords = inner.__kwdefaults__ or {}
        node.args.defaults = [ast.Name(self.source_of(each)) for each in inner.__defaults__ or ()]
        node.args.kw_defaults = [
            ast.Name(self.source_of(keywords[arg.arg])) if arg.arg in keywords else None
            for arg in node.args.kwonlyargs
        ]
        code, cells = inner.__code__, [cell.cell_contents for cell in inner.__closure__ or ()]
        read = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        names = read & {name for each in codes_in(code) for name in each.co_names}
        names |= {
            y.id for each in node.decorator_list for y in ast.walk(each) if isinstance(y, ast.Name)
        }
        scope = inner.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
        return node, scope, {*names, *code.co_freevars}

    def _define(self, name: str, x: Any) -> None:
        if isinstance(x, ModuleType):
            self._bind(name, x, lambda: f"import {x.__name__} as {name}")
        elif getattr(x, "__name__", None) == name:
            self._named(x)
        else:
            self._bind(name, x, lambda: f"{name} = {self.source_of(x)}")


def _array(x: Any) -> str:
    if jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
        return f"jax.random.split(jax.random.key(0), {x.shape})"
    data = np.asarray(x)
    if isinstance(x, np.generic):
        return f"np.dtype('{data.dtype}').type({literal(x)})"
    if data.size <= _LARGEST_WRITTEN:
        text = f"np.array({literal(data)}, '{data.dtype}')" + f".reshape({data.shape})" * (
            not data.size
        )
    else:
        finite = data[np.isfinite(data)].real
        low, high = (
            float(end) if data.dtype.kind not in "biu" else int(end)
            for end in (finite.min(), finite.max())
        )
        text = f"stand_in({data.shape}, '{data.dtype}', {low}, {high})"
    return f"jnp.asarray({text})" if isinstance(x, jax.Array) else text
