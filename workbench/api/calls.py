"""A call whose arguments and results are pytrees with any leaves, not only arrays."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from workbench.api.numbers import is_too_fine
from workbench.api.statics import Static
from workbench.compiler.frontend.python.integers import LARGEST_ARGUMENT

Function = Callable[..., Any]
Argnums = int | Sequence[int]

_SCALARS = (float, complex, np.generic)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Number:
    """A number, or an array that `is_too_fine`, which is traced and is not differentiated."""

    value: Any
    kind: type = field(metadata={"static": True})


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (np.ndarray, *_SCALARS)) and np.asarray(leaf).dtype.kind not in "OSUMm"


def _wrapped(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)
    return leaf if is_array or is_numeric(leaf) else Static(leaf)


def wrapped(tree: Any) -> Any:
    """`tree` with each leaf that is no array or float made `Static`."""
    return jax.tree.map(_wrapped, tree)


def is_wrapper(node: Any) -> bool:
    return isinstance(node, Static | Number)


def has_wrappers(tree: Any) -> bool:
    return any(map(is_wrapper, jax.tree.leaves(tree, is_leaf=is_wrapper)))


def unwrapped(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.value if is_wrapper(x) else x, tree, is_leaf=is_wrapper)


class Call:
    """Arguments, of which those at `positions` are differentiated."""

    def __init__(self, args: Any, kwargs: Any, positions: Collection[int] = ()) -> None:
        self.args, self.kwargs = args, kwargs
        self._tree: Any
        self.leaves, self._tree = jax.tree.flatten((args, kwargs))
        others = [k for k, leaf in enumerate(self.leaves) if not isinstance(leaf, jax.Array)]
        self._inputs = list(self.leaves)
        varied = self._varied(positions) if others else ()
        #: The leaves that may be traced or static; and those of them that are no Python integer.
        self.numbers: list[int] = []
        for k in others:
            leaf = self.leaves[k]
            is_small = type(leaf) is int and abs(leaf) <= LARGEST_ARGUMENT
            if k in varied:
                self._inputs[k] = leaf if isinstance(leaf, int | float) else _wrapped(leaf)
            elif is_small or (isinstance(leaf, _SCALARS) and is_numeric(leaf)) or is_too_fine(leaf):
                self.numbers.append(k)
            else:
                self._inputs[k] = _wrapped(leaf)
        self.floats = tuple(k for k in self.numbers if type(self.leaves[k]) is not int)

    def _varied(self, positions: Collection[int]) -> set[int]:
        varied, first = set[int](), 0
        for k, tree in enumerate(self._tree.children()[0].children()):
            varied.update(range(first, first + tree.num_leaves) if k in positions else ())
            first += tree.num_leaves
        return varied

    def wrapped(self, traced: Collection[int]) -> tuple[Any, Any]:
        """The arguments for `jit`, with these of the `numbers` traced, and the others static."""
        inputs = list(self._inputs)
        for k in self.numbers:
            inputs[k] = Number(inputs[k], type(inputs[k])) if k in traced else Static(inputs[k])
        arguments: tuple[Any, Any] = self._tree.unflatten(inputs)
        return arguments

    @staticmethod
    def signature(tree: Any) -> Any:
        """All but the weak types of what `jit` goes by, which is quicker to get."""
        leaves, structure = jax.tree.flatten(tree)
        types = ((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
        return structure, jax.enable_x64.value, *types


def unbound(f: Any) -> Any:
    while isinstance(f, partial):
        f = f.func
    return f


def name_of(f: Any) -> str:
    name = getattr(f := unbound(f), "__name__", type(f).__name__)
    return name if name.isidentifier() else "f"
