"""The common form of the values that a variable can have, with a slot wherever they differ."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench import compat
from workbench.compiler.frontend.python.checks import Unsure
from workbench.compiler.frontend.python.doubles import WORDS, as_double
from workbench.compiler.frontend.python.floats import (
    Origin,
    as_float,
    narrowed,
    origin_of,
    with_all_digits,
)
from workbench.compiler.frontend.python.holders import (
    UNBOUND,
    attributes_of,
    holder_kind,
    is_record,
)
from workbench.compiler.frontend.python.integers import (
    as_integer,
    as_static,
    bound_of,
    is_static,
    is_traced,
)
from workbench.compiler.frontend.python.ranges import ANY, Range, range_of, union, within
from workbench.compiler.frontend.python.session import current, here

_NUMERIC = (bool, int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)
_DEEPEST = 32


class Mismatch(Exception):
    """The values have no common form. The message continues a sentence about their variable."""


@dataclass(frozen=True, eq=False)
class Same:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and _is_same(self.value, other.value)


@dataclass(frozen=True)
class Slot:
    shape: tuple[int, ...]
    dtype: Any
    is_weak: bool
    #: If it holds Python integers, how large they can be.
    bound: float | None
    #: Python would know what it holds, were the loops around it unrolled.
    is_static: bool
    is_numpy: bool
    #: If it holds Python floats, what they are computed from.
    origin: Origin | None
    values: Range = ANY

    @property
    def is_doubled(self) -> bool:
        return self.origin is not None and self.origin.is_doubled

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        if self.is_doubled:
            return WORDS
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.is_weak)

    def filled(self, value: Any, now: Callable[[Any], Any] = lambda x: x) -> Any:
        """`now` gives what a tracer of a block has become since."""
        if self.is_doubled:
            return as_double(math.nan if value is UNBOUND else now(with_all_digits(value)))
        # Python could not read a value that is not set, so any will do. NaN shows a misuse.
        if (value := now(value)) is UNBOUND:
            value = jnp.zeros(self.shape, self.dtype)
            value = value + math.nan if jnp.issubdtype(self.dtype, jnp.inexact) else value
        if jnp.issubdtype(self.dtype, jax.dtypes.extended):
            return value
        value = lax.convert_element_type(jnp.asarray(value, self.dtype), self.dtype)
        return compat.weakly_typed(value) if self.is_weak else value


@dataclass(frozen=True)
class Tree:
    kind: Any
    children: tuple["Template", ...]
    rebuild: Callable[[list[Any]], Any] = field(compare=False)
    #: Python may have other references to the containers that it stands for.
    is_shared: bool = field(compare=False)


@dataclass(frozen=True)
class IfSet:
    """A variable that may not be set. Whether it is has a slot only in a trace that checks."""

    value: "Template"
    is_set: Same | Slot


Template = Same | Slot | Tree | IfSet


def _is_same(a: Any, b: Any) -> bool:
    is_plain = type(a) is type(b) and isinstance(a, int | float | str | np.number | range)
    return a is b or (is_plain and repr(a) == repr(b))


def parts(value: Any) -> tuple[Any, list[Any], Callable[[list[Any]], Any]] | None:
    """A container's kind, its children, and a function that makes its like from others."""
    kind = type(value)
    if isinstance(value, (*_NUMERIC, Enum)) or value is None:
        return None
    if isinstance(value, list | tuple):
        return (kind, len(value)), list(value), getattr(kind, "_make", kind)
    if isinstance(value, dict):
        keys = tuple(value)
        return (kind, keys), list(value.values()), lambda xs: _refilled(value, keys, xs)
    if jax.tree_util.is_tree_node(kind):
        children, tree = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        return tree, children, partial(jax.tree.unflatten, tree)
    if is_record(value) and not isinstance(value, type):
        fields = attributes_of(value)
        keys = tuple(sorted(fields))
        return (kind, keys), [fields[key] for key in keys], lambda xs: _refilled(value, keys, xs)
    return None


def _refilled(model: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    new = copy.copy(model)
    store: Any = type(new).__setitem__ if isinstance(new, dict) else object.__setattr__
    for key, value in zip(keys, values, strict=True):
        store(new, key, value)
    return new


def joined(
    values: Sequence[Any], *, repeats: bool = False, private: Collection[int] = (), depth: int = 0
) -> Template:
    """With `repeats`, the values are those of a loop's first iterations, and so bound nothing.

    The containers whose identities are `private` have no other reference to them.
    """
    given = [value for value in values if value is not UNBOUND] or [UNBOUND]
    first, split = given[0], parts(given[0])
    # What only some paths set was made in a traced block, whose tracers may not leave it.
    may_stay = len(given) == len(values) or not (is_traced(first) or split)
    if may_stay and all(_is_same(first, value) for value in given):
        return Same(first)
    if all(isinstance(value, _NUMERIC) for value in given):
        return _slot(given, repeats)
    others = [parts(value) for value in given]
    if split is None or depth > _DEEPEST or any(not x or x[0] != split[0] for x in others):
        kinds = " or ".join(dict.fromkeys(map(_described, given)))
        raise Mismatch(
            f"may be {kinds}, as a traced test decides. Give it the same structure on every path, "
            "with numbers or arrays where the paths differ"
        )
    is_shared = any(id(value) not in private for value in given)
    freeze(given if is_shared else [])
    missing = [UNBOUND] * (len(values) - len(given))
    columns = zip(*(each[1] for each in others if each), strict=True)
    children = (
        joined([*c, *missing], repeats=repeats, private=private, depth=depth + 1) for c in columns
    )
    return Tree(split[0], tuple(children), split[2], is_shared)


def _unsure(value: Any) -> Unsure:
    return value if type(value) is Unsure else Unsure(value, value is not UNBOUND)


def joined_if_set(values: Sequence[Any], **options: Any) -> Template:
    """`joined`, for the values of a variable that some paths may have left unset."""
    inner = joined([_unsure(value).value for value in values], **options)
    if inner == Same(UNBOUND):
        return inner
    flag = Slot((), np.dtype(bool), False, None, False, False, None)
    return IfSet(inner, flag if current().checks else Same(None))


def _described(value: Any) -> str:
    if isinstance(value, _NUMERIC):
        return f"an array of shape {np.shape(value)}" if np.shape(value) else "a number"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"


def _slot(values: Sequence[Any], repeats: bool) -> Slot:
    types = list(dict.fromkeys(map(jax.typeof, values)))
    if len(shapes := dict.fromkeys(each.shape for each in types)) > 1:
        raise Mismatch(
            f"changes its shape, between {' and '.join(map(str, shapes))}, as a traced test "
            "decides. Give it one shape throughout: start from jnp.zeros of the full size"
        )
    dtype, is_weak = types[0].dtype, types[0].weak_type
    if len(types) > 1:
        examples = (np.zeros((), x.dtype).item() if x.weak_type else x.dtype for x in types)
        dtype, is_weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
    bounds = [bound for value in values if (bound := bound_of(value)) is not None]
    bound = None if len(bounds) < len(values) else math.inf if repeats else max(bounds)
    origin = origin_of(*values) if jnp.issubdtype(dtype, jnp.floating) else None
    known = ANY if types[0].shape else union(list(map(range_of, values)))
    return Slot(
        types[0].shape,
        jax.dtypes.canonicalize_dtype(dtype, True),
        is_weak,
        bound,
        all(map(is_static, values)),
        all(isinstance(value, np.ndarray) for value in values),
        origin | Origin.RECURRENCE if repeats and origin is not None else origin,
        known._replace(low=-math.inf, high=math.inf) if repeats else known,
    )


def with_slots(template: Template, **changes: Any) -> Template:
    if isinstance(template, Tree):
        children = tuple(with_slots(child, **changes) for child in template.children)
        return replace(template, children=children)
    if isinstance(template, IfSet):
        return replace(template, value=with_slots(template.value, **changes))
    return replace(template, **changes) if isinstance(template, Slot) else template


def freeze(containers: Sequence[Any]) -> None:
    """Python would share these where a copy is made, so a later change to one would go unseen."""
    holders = (kind(x) for x in containers if (kind := holder_kind(x)))
    current().frozen += [(holder, here()) for holder in holders]


def slots(template: Template) -> Iterator[Slot]:
    if isinstance(template, Slot):
        yield template
    elif isinstance(template, Tree):
        for child in template.children:
            yield from slots(child)
    elif isinstance(template, IfSet):
        yield from (*slots(template.value), *slots(template.is_set))


def contents(template: Template, value: Any) -> Iterator[Any]:
    """What `value` has in each slot."""
    if isinstance(template, Slot):
        yield value
    elif isinstance(template, Tree):
        split = parts(value)
        children = split[1] if split else [UNBOUND] * len(template.children)
        for child, own in zip(template.children, children, strict=True):
            yield from contents(child, own)
    elif isinstance(template, IfSet):
        yield from contents(template.value, _unsure(value).value)
        yield from contents(template.is_set, _unsure(value).is_set)


def built(template: Template, arrays: Iterator[Any]) -> Any:
    """A value with the next of `arrays` in each slot."""
    if isinstance(template, Same):
        return template.value
    if isinstance(template, IfSet):
        return Unsure(built(template.value, arrays), built(template.is_set, arrays))
    if isinstance(template, Slot):
        array = next(arrays)
        if template.origin is not None and template.is_doubled:
            array = narrowed(array, template.origin, is_weak=template.is_weak)
        elif template.is_weak and not array.weak_type:
            array = compat.weakly_typed(array)
        if template.origin is not None and not template.is_doubled:
            as_float(array, template.origin)
        array = within(as_static(array) if template.is_static else array, template.values)
        current().numpy_arrays |= {id(array): array} if template.is_numpy else {}
        return array if template.bound is None else as_integer(array, template.bound)
    value = template.rebuild([built(child, arrays) for child in template.children])
    current().joined[id(value)] = value
    freeze([value] if template.is_shared else [])
    return value


def references(value: Any, counts: Counter[int]) -> Iterator[Any]:
    """`value` and all inside it, each once. `counts` gains how often each is referred to."""
    counts[id(value)] += 1
    if counts[id(value)] == 1:
        yield value
        for child in split[1] if (split := parts(value)) else ():
            yield from references(child, counts)
