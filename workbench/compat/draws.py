"""A draw from one key of JAX's default generator, as the hashes that it takes."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.random import threefry_prng_impl as _threefry

from workbench.compat.jaxprs import is_unset


def _key(data: jax.Array) -> Any:
    return jax.random.wrap_key_data(data, impl=_threefry.name)


#: From a key's data, the other operands, and the parameters that are named.
_DRAWS: dict[str, tuple[tuple[str, ...], Callable[..., jax.Array]]] = {
    "random_split": (("shape",), lambda *args: _key(_threefry.split(*args))),
    "random_fold_in": ((), lambda *args: _key(_threefry.fold_in(*args))),
    "random_bits": (("bit_width", "shape"), _threefry.random_bits),
}


def opened_draw(eqn: Any, most: int) -> Any:
    """A jaxpr with the value of `eqn`, if that draws up to `most` numbers or keys. Or else None."""
    if eqn.primitive.name not in _DRAWS:
        return None
    (names, draw), avals = _DRAWS[eqn.primitive.name], [x.aval for x in eqn.invars]
    is_one_key = avals[0].dtype.name == "key<fry>" and not any(x.shape for x in avals)
    is_usual = all(is_unset(x) for name, x in eqn.params.items() if name not in names)
    if not (is_one_key and is_usual and 0 < math.prod(eqn.outvars[0].aval.shape) <= most):
        return None

    def opened(key: jax.Array, *rest: jax.Array) -> jax.Array:
        return draw(jax.random.key_data(key), *rest, *map(eqn.params.get, names))

    return jax.make_jaxpr(opened)(*avals)
