"""Whether a rewritten program gives the value and the derivative of the original.

The original's own rounding is no fault of the rewrite. So what is allowed at each point is half the
digits, and ten times the original's error. That error is measured against float64, and by how far
the result moves when each operation's is disturbed by one rounding.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.compiler.frontend.jaxprs import capture_values
from workbench.compiler.ir.builder import Builder, rewritten
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import Cost, definition, is_native
from workbench.devices import backend

_DISTURBANCES, _MARGIN = 4, 10
#: A number below this may come of one that was flushed to zero.
_TINY = 1e-30


class Difference(NamedTuple):
    point: int
    #: The argument whose derivative differs, or None if the value does.
    position: int | None
    expected: np.ndarray
    got: np.ndarray


def differences(
    before: Region, after: Region, exact: Region, points: Sequence[np.ndarray]
) -> Iterator[Difference]:
    """The first in the value, and then in each derivative. `exact` is `before` in float64.

    `points` has, for each parameter, a row for each point.
    """
    old, new = (_results(_differentiated(x), points) for x in (before, after))
    whole = _differentiated(exact)
    truth = old if exact is before else _results(whole, points)
    eps = max(float(jnp.finfo(x.dtype).eps) for x in before.results if x.type.is_float)
    moved = [_results(_disturbed(whole, eps, seed), points) for seed in range(_DISTURBANCES)]
    count, is_sound = len(points[0]), np.ones(len(points[0]), bool)
    positions = [None, *(k for k, x in enumerate(before.params) if x.active)]
    for k, position in enumerate(positions):
        with np.errstate(all="ignore"):
            error = np.max([abs(x[k] - truth[k]) for x in (old, *moved)], axis=0)
            allowed = np.sqrt(eps) * abs(truth[k]) + _MARGIN * error + _TINY
            is_known = np.isfinite(allowed) & is_sound[:, None]
            is_wrong = (is_known & ~(abs(new[k] - truth[k]) <= allowed)).reshape(count, -1).any(1)
        is_sound &= np.isfinite(allowed).all(1) if position is None else True
        for point in np.flatnonzero(is_wrong)[:1]:
            yield Difference(int(point), position, old[k][point], new[k][point])


def is_ever_finite(region: Region, points: Sequence[np.ndarray]) -> bool:
    return any(np.isfinite(x).any() for x in _results(region, points))


def _differentiated(region: Region) -> Region:
    """It gives the value, and the gradient of a weighted sum of that by each argument."""
    function = as_function(region.ops, region.params, region.results)
    varied = tuple(k for k, x in enumerate(region.params) if x.active)

    def weighted(*args: Any) -> tuple[Any, Any]:
        flat = jnp.concatenate([jnp.ravel(x) for x in function(*args)])
        # A weight over 1 could make an overflow that the user would not meet.
        return jnp.sum(flat * (1 - np.arange(flat.size) % 7 / 8).astype(flat.dtype)), flat

    has_while = any(isinstance(op, Loop) and op.length is None for op in region.walk())
    both = (jax.jacfwd if has_while else jax.grad)(weighted, varied, has_aux=True)
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in region.params)
    return pruned(capture_values(jax.make_jaxpr(lambda *xs: both(*xs)[::-1])(*types), backend()))


def _results(region: Region, points: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each has a row for each point. Run an operation at a time, XLA rewrites nothing."""
    args = [x.astype(param.dtype) for x, param in zip(points, region.params, strict=True)]
    results = jax.vmap(as_function(region.ops, region.params, region.results))(*args)
    return [np.asarray(x, float).reshape(len(x), -1) for x in results]


def _disturbed(region: Region, eps: float, seed: int) -> Region:
    rng = np.random.default_rng(seed)

    def rounded(b: Builder, op: Op) -> list[Value] | None:
        is_inexact = is_native(op) and op.result.type.is_float and not definition(op).moves
        if not is_inexact or definition(op).cost is Cost.FREE or definition(op).passes_over:
            return None
        (result,) = b.append(op)
        shifts = rng.choice([-1, 1], result.shape) * rng.uniform(1, 2, result.shape)
        return [b.emit("mul", result, constant(1 + eps * shifts, result.dtype))]

    return rewritten(region, rounded)
