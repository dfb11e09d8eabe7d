"""Small programs on which a user's pass may do something, the smallest first.

Nearly all programs leave a rule idle. So those that are made only of the operations and numbers
that its code names are listed to a greater depth than the rest.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, count, islice, product
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sympy import Expr

from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.frontend.python.source import is_library_file
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import Region, Type, Value
from workbench.compiler.ir.table import TABLE, definition
from workbench.compiler.rewrite import Pass
from workbench.extend.patterns import Identity, operations_for

VARIABLES = "abcdefgh"
#: Arrays are square, so that any of the operations can follow any other.
SIDE = 3
_MOST_GENERAL, _MOST_NAMED, _DEEPEST = 6000, 20_000, 6
_USUAL = "add sub mul div neg pow exp log sqrt sin cos tanh abs max min".split()


class Step(NamedTuple):
    kind: str
    arity: int
    params: Mapping[str, Any] = {}


class Tree(NamedTuple):
    """An expression. A leaf is a variable's name, or a number."""

    head: Step | str | float
    args: tuple["Tree", ...] = ()

    def walk(self) -> Iterator["Tree"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(x.head for x in self.walk() if isinstance(x.head, str)))

    @property
    def has_arrays(self) -> bool:
        return any(x.head.kind in _ON_ARRAYS for x in self.walk() if isinstance(x.head, Step))

    @property
    def pattern(self) -> tuple[Any, ...]:
        """The same for the same expression in other variables."""
        names = self.variables
        heads = (x.head for x in self.walk())
        return tuple(str(names.index(x)) if isinstance(x, str) else repr([x]) for x in heads)

    def sound_region(self, shape: tuple[int, ...]) -> Region | None:
        """None if it makes no sense, as where it adds a test or sums a number."""
        with suppress(Exception):
            region = self.region(shape, np.float64)
            for op in region.ops:
                flags = [not x.type.is_float for x in op.args]
                if flags != [definition(op).is_flagged, *[False] * (len(flags) - 1)]:
                    return None
                if not definition(op).elementwise and any(len(x.shape) != 2 for x in op.args):
                    return None
                if len({x.shape for x in op.args} - {()}) > 1:
                    return None
            return region if region.ops and region.results[0].type.is_float else None
        return None

    def region(self, shape: tuple[int, ...], dtype: Any) -> Region:
        b, type = Builder(), Type(shape, np.dtype(dtype))
        params = {name: Value(type, name=name, active=True) for name in self.variables}

        def value(tree: Tree) -> Value:
            if isinstance(head := tree.head, Step):
                return b.emit(head.kind, *map(value, tree.args), **head.params)
            return params[head] if isinstance(head, str) else constant(head, dtype)

        return b.finish(params.values(), [value(self)])


_ON_ARRAYS = {
    **{
        kind: [Step(kind, 1, {"axes": axes}) for axes in ((0, 1), (0,), (1,))]
        for kind in ("sum", "prod", "amax", "amin")
    },
    "transpose": [Step("transpose", 1, {"axes": (1, 0)})],
    "reverse": [Step("reverse", 1, {"axes": (0,)})],
    "reshape": [Step("reshape", 1, {"shape": (SIDE * SIDE,)})],
    "dot": [Step("dot", 2, {"dims": (((k,), (0,)), ((), ())), "exact": False}) for k in (1, 0)],
}

#: What an expression cannot be: loops, branches, and moves of an array's elements.
_ON_NUMBERS = (
    "jnp.where(a > b, a, 2 * b)",
    "jnp.where(a > 0, jnp.log(a), b)",
    "lax.cond(a > b, lambda: a * b, lambda: jnp.sin(a))",
    "lax.fori_loop(0, 3, lambda i, x: a * x + b, c)",
    "lax.fori_loop(0, 40, lambda i, x: x + b, a)",
    "lax.fori_loop(0, 5, lambda i, x: jnp.tanh(b * x + i), a)",
    "lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] * b), (0, a))[1]",
)
_ON_MATRICES = (
    "lax.scan(lambda x, row: (jnp.sin(x) + row, x), b[0], a)[1]",
    "lax.scan(lambda x, row: (b @ x + row, None), b[0], a, reverse=True)[0]",
    "jnp.concatenate([a[1:], b[:1]]) * a",
    "jnp.cumsum(a, 0) - jnp.mean(a[0] * b)",
    "a.at[1].set(b[0])[jnp.array([1, 1, 2])]",
)
PROGRAMS = [*((x, ()) for x in _ON_NUMBERS), *((x, (SIDE, SIDE)) for x in _ON_MATRICES)]


@cache
def captured(text: str, shape: tuple[int, ...], dtype: Any) -> Region:
    names = [name for name in VARIABLES if re.search(rf"\b{name}\b", text)]
    f = eval(f"lambda {', '.join(names)}: {text}", {"jnp": jnp, "lax": lax})
    jaxpr = jax.make_jaxpr(f)(*[jax.ShapeDtypeStruct(shape, dtype)] * len(names))
    return capture("f", jaxpr, names, [True] * len(names)).body


def _steps(kind: str, numbers: Collection[float]) -> list[Step]:
    entry = TABLE[kind]
    if kind == "integer_pow":
        powers = dict.fromkeys([2, 3, -1, *(int(x) for x in numbers if x == int(x) and x > 1)])
        return [Step(kind, 1, {"y": y}) for y in powers]
    is_written = entry.primitives and not entry.is_transparent and kind not in ("quotient", "round")
    if entry.elementwise and entry.infer and is_written:
        with suppress(TypeError):
            entry.infer(*[Type((), np.dtype(float))] * len(entry.operands))
            return [Step(kind, len(entry.operands))]
    return _ON_ARRAYS.get(kind, [])


def trees_for(each: Pass) -> Iterator[Tree]:
    if isinstance(each.origin, Identity):
        names = sorted(each.origin.before.free_symbols, key=str)
        yield _tree(each.origin.before, dict(zip(names, VARIABLES, strict=False)))
        return
    words = list(_constants(each.origin.match if each.origin else each.run, set()))
    kinds = [x for x in dict.fromkeys(words) if isinstance(x, str) and x in TABLE]
    numbers = [float(x) for x in words if type(x) in (int, float) and abs(x) < 1e6]
    numbers = list(dict.fromkeys([2.0, 1.0, 0.0, 0.5, -1.0, *numbers]))[:10]

    def listed(kinds: Iterable[str], numbers: Sequence[float], most: int) -> Iterator[Tree]:
        steps = [step for kind in kinds for step in _steps(kind, numbers)]
        return islice(_by_size(steps, [*"abc", *numbers]), most)

    yield from listed(kinds, [], _MOST_NAMED)
    yield from listed(kinds, numbers, _MOST_NAMED)
    yield from listed(TABLE, numbers[:1], _MOST_GENERAL // 6)
    yield from listed(dict.fromkeys([*kinds, *_USUAL]), numbers[:1], _MOST_GENERAL)


def _tree(expr: Expr, names: Mapping[Expr, str]) -> Tree:
    if expr.is_Symbol or expr.is_number:
        return Tree(names[expr] if expr.is_Symbol else float(expr))
    kind, operands, params = operations_for(expr)[0]
    return Tree(Step(kind, len(operands), params), tuple(_tree(x, names) for x in operands))


def _by_size(steps: Sequence[Step], leaves: Sequence[str | float]) -> Iterator[Tree]:
    """Each expression once, whatever its variables are called."""
    made: list[list[Tree]] = [[Tree(leaf) for leaf in leaves]]
    for size in islice(count(1), _DEEPEST):
        made.append([])
        for step in steps:
            splits = (x for x in product(range(size), repeat=step.arity) if sum(x) == size - 1)
            for args in chain.from_iterable(product(*(made[k] for k in x)) for x in splits):
                if names := "".join((tree := Tree(step, args)).variables):
                    made[size].append(tree)
                    yield from [tree] * VARIABLES.startswith(names)


def _constants(source: Any, seen: set[int]) -> Iterator[Any]:
    """The strings and numbers in a function of the user's, and in all that it refers to."""
    if id(source) in seen:
        return
    seen.add(id(source))
    parts: Iterable[Any] = ()
    if isinstance(source, str | int | float):
        yield source
    elif isinstance(source, tuple | list | set | frozenset | dict):
        parts = [*islice(source, 100), *islice(getattr(source, "values", tuple)(), 100)]
    elif isinstance(source, CodeType):
        parts = source.co_consts
    elif isinstance(source, partial):
        parts = source.func, source.args, source.keywords
    elif (code := getattr(source, "__code__", None)) and not is_library_file(code.co_filename):
        cells = [cell.cell_contents for cell in source.__closure__ or ()]
        parts = [code, source.__defaults__, *cells, *map(source.__globals__.get, _names(code))]
    for part in parts:
        yield from _constants(part, seen)


def _names(code: CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return [*code.co_names, *chain.from_iterable(map(_names, inner))]
