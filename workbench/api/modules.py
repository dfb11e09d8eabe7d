"""Equinox's and Flax NNX's modules as arguments, by way of a pure function of their arrays.

A module that `jax.grad` can serve gets the gradient that `jax.grad` gives. Any other gets that of
its own library. Neither library is imported here: one that has modules has been imported already.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from workbench.compiler.frontend.python.adapters import Adapter


@dataclass(frozen=True)
class _Slot:
    """In the place of a module, what is differentiated of it."""

    weights: Any
    number: int


# With no key of its own, it adds nothing to the names that `explain` shows.
jax.tree_util.register_pytree_with_keys(
    _Slot,
    lambda x: ([("", x.weights)], x.number),
    lambda number, own: _Slot(next(iter(own)), number),
)


class _Rest(NamedTuple):
    """All else. NNX's modules are split together, since they may share variables."""

    equinox: dict[int, Any]
    graph: Any
    state: Any


def _is_slot(node: Any) -> bool:
    return isinstance(node, _Slot)


def _kinds(library: str, *names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(library), name, None) for name in names)
    return tuple(filter(None, found))


def _is_all_floats(tree: Any) -> bool:
    dtypes = (getattr(x, "dtype", type(x)) for x in jax.tree.leaves(tree))
    return all(x in (float, complex) or _is_inexact(x) for x in dtypes)


def _is_inexact(dtype: Any) -> bool:
    return not isinstance(dtype, type) and bool(jnp.issubdtype(dtype, jnp.inexact))


def _merged(slots: list[_Slot], rest: _Rest) -> dict[int, Any]:
    """NNX's modules by number, with variables of their own."""
    nnx = sys.modules["flax.nnx"]
    own = {x.number: x.weights for x in slots if x.number not in rest.equinox and x.weights}
    modules: dict[int, Any] = nnx.merge(
        rest.graph, *jax.tree.map(lambda x: x, (nnx.State(own), rest.state))
    )
    return modules


class Pure(Adapter):
    """It takes `Opened.args`, and gives what changed in the modules beside its results.

    Its keyword `has_aux` is None if it is not differentiated.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        *given, rest = args
        nnx, has_aux = sys.modules.get("flax.nnx"), self.keywords["has_aux"]
        slots = list(filter(_is_slot, jax.tree.leaves((given, kwargs), is_leaf=_is_slot)))
        modules = {} if rest.graph is None else _merged(slots, rest)

        def module(node: Any) -> Any:
            if not _is_slot(node) or node.number in modules:
                return modules[node.number] if _is_slot(node) else node
            return sys.modules["equinox"].combine(node.weights, rest.equinox[node.number])

        def variables() -> dict[Any, tuple[Any, list[Any]]]:
            flat = nnx.to_flat_state(nnx.state(modules)) if nnx and modules else ()
            return {path: (x, jax.tree.leaves(x)) for path, x in flat}

        given, kwargs = _replaced(module, _is_slot, given, kwargs)
        before = variables()
        results = self.func(*given, **kwargs)
        changed = {
            path: x
            for path, (x, leaves) in variables().items()
            if path not in before or list(map(id, leaves)) != list(map(id, before[path][1]))
        }
        changes = nnx.from_flat_state(changed) if nnx and changed else None
        if has_aux is None:
            return results, changes
        if has_aux and not (isinstance(results, tuple | list) and len(results) == 2):
            raise TypeError(f"with has_aux, the function must return a pair, and not {results}")
        value, aux = results if has_aux else (results, None)
        return value, (aux, changes)

    @property
    def __wrapped__(self) -> Any:
        return self.func


def _replaced(
    change: Callable[[Any], Any], is_leaf: Callable[[Any], bool], args: Any, kwargs: Any
) -> tuple[list[Any], dict[str, Any]]:
    """An argument that holds no such leaf stays the very same object."""

    def each(tree: Any) -> Any:
        has_any = any(map(is_leaf, jax.tree.leaves(tree, is_leaf=is_leaf)))
        return jax.tree.map(change, tree, is_leaf=is_leaf) if has_any else tree

    return list(map(each, args)), {name: each(x) for name, x in kwargs.items()}


class Opened:
    """A call with `_Slot`s for its modules, and one more positional argument."""

    def __init__(self, args: Any, kwargs: Any, found: dict[int, Any], varied: set[int]) -> None:
        """`found` has the modules by their ids, of which the `varied` come first."""
        numbers = {key: k for k, key in enumerate(found)}
        weights, rests = dict[int, Any](), dict[int, Any]()
        self._graphs = {}
        for k, module in enumerate(found.values()):
            if isinstance(module, _kinds("equinox", "Module")):
                equinox = sys.modules["equinox"]
                weights[k], rests[k] = equinox.partition(module, equinox.is_inexact_array)
            else:
                self._graphs[k] = module
        active = [k for key, k in numbers.items() if key in varied and k in self._graphs]
        self._is_all_floats = _is_all_floats([self._graphs[k] for k in active])
        graph = state = None
        if self._graphs:
            nnx = sys.modules["flax.nnx"]

            def is_weight(path: Any, x: Any) -> bool:
                return path[0] in active and (self._is_all_floats or isinstance(x, nnx.Param))

            graph, own, state = nnx.split(self._graphs, is_weight, ...)
            weights |= {k: own[k] if k in own else nnx.State({}) for k in active}
        self._rest = _Rest(rests, graph, state)

        def slot(node: Any) -> Any:
            k = numbers.get(id(node))
            return node if k is None else _Slot(weights.get(k), k)

        given, self.kwargs = _replaced(slot, lambda x: id(x) in found, args, kwargs)
        self.args = (*given, self._rest)

    def update(self, changes: Any) -> None:
        if changes is not None:
            sys.modules["flax.nnx"].update(self._graphs, changes)

    def gradient(self, slotted: Any, changes: Any) -> Any:
        slots = list(filter(_is_slot, jax.tree.leaves(slotted, is_leaf=_is_slot)))
        is_as_in_jax = self._graphs and self._is_all_floats and changes is None
        modules = _merged(slots, self._rest) if is_as_in_jax else {}

        def own(node: Any) -> Any:
            if not _is_slot(node) or node.number in self._rest.equinox:
                return node.weights if _is_slot(node) else node
            if modules:
                return modules[node.number]
            nnx = sys.modules["flax.nnx"]
            return nnx.filter_state(node.weights, nnx.Param)

        return jax.tree.map(own, slotted, is_leaf=_is_slot)


def opened(args: Any, kwargs: Any, positions: Collection[int], allow_int: bool) -> Opened | None:
    """None if the call has no module that needs it. The arguments at `positions` are varied."""
    if "flax.nnx" not in sys.modules and "equinox" not in sys.modules:
        return None
    graphs, trees = _kinds("flax.nnx", "Module", "Pytree", "Rngs"), _kinds("equinox", "Module")

    def modules_in(tree: Any, kinds: tuple[type, ...]) -> list[Any]:
        nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kinds)) if kinds else ()
        return [x for x in nodes if isinstance(x, kinds)]

    def is_served(module: Any) -> bool:
        leaves = jax.tree.leaves(module)
        is_numbers = allow_int and all(hasattr(x, "dtype") or isinstance(x, int) for x in leaves)
        return isinstance(module, trees) and (is_numbers or _is_all_floats(leaves))

    varied = modules_in([args[k] for k in sorted(positions)], graphs + trees)
    varied = [x for x in varied if not is_served(x)]
    every = modules_in((args, kwargs), graphs)
    if len(every) > 1:
        own = [set(map(id, modules_in(x, _kinds("flax.nnx", "Variable")))) for x in every]
        uses, ids = Counter(chain(*own)), set(map(id, varied))
        if any(
            uses[v] > 1 for x, each in zip(every, own, strict=True) if id(x) in ids for v in each
        ):
            if _is_all_floats(varied):
                return None
            raise ValueError("a differentiated module shares variables with another argument")
    found = {id(x): x for x in (*varied, *every)}
    return Opened(args, kwargs, found, set(map(id, varied))) if found else None
