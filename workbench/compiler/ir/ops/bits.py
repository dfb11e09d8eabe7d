"""Primitives with no derivative that stay as JAX wrote them: those on bits and random keys."""

from typing import Any

from workbench.compiler.ir.table import Cost, Derivative, define, everywhere

#: A hash takes about as long as this many steps of a binary search.
_HASH = 10


def _kept(primitives: str, **facts: Any) -> None:
    usual = {"partials": Derivative.ZERO, "domain": everywhere, "cost": Cost.CHEAP}
    for primitive in primitives.split():
        define(primitive, **usual | facts)


_kept(
    """bitcast_convert_type clz population_count shift_left shift_right_arithmetic
    shift_right_logical""",
    is_arithmetic=True,
    is_pointwise=True,
)
_kept("threefry2x32", cost=Cost.TRANSCENDENTAL, is_pointwise=True)
_kept("iota_2x32_shape platform_index", is_arithmetic=True)
_kept("random_clone random_seed random_unwrap random_wrap", is_arithmetic=True)
_kept(
    "random_bits random_fold_in random_split",
    cost=Cost.TRANSCENDENTAL,
    is_arithmetic=True,
    rounds=_HASH,
)
# It draws other numbers each time that it runs, though JAX gives it no effect.
_kept("rng_uniform", partials=Derivative.BY_JAX, cost=Cost.LIBRARY, is_pinned=True)
