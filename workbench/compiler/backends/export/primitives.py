"""JAX's public functions for the primitives that the IR leaves opaque."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from jax import lax

from workbench.compiler.ir.expressions import tuple_of
from workbench.compiler.ir.nodes import Opaque
from workbench.compiler.ir.ops.kept import SCATTERS, UNINITIALISED

_INDEXING = "indices_are_sorted={indices_are_sorted}, unique_indices={unique_indices}, mode={mode}"

#: Each is a format string over the primitive's parameters, and gives a result of `args`.
_CALLS = {
    "add_any": "lax.add(*args)",
    "pad": "lax.pad(*args, {padding_config})",
    "tile": "jnp.tile(*args, {reps})",
    "convert_element_type": "lax.convert_element_type(*args, {new_dtype})",
    "gather": "lax.gather(*args, {dimension_numbers}, {slice_sizes}, "
    + f"{_INDEXING}, fill_value={{fill_value}})",
    **{
        name: f"lax.{name.replace('-', '_')}(*args, {{dimension_numbers}}, {_INDEXING})"
        for name in SCATTERS
    },
    **{
        name: f"lax.{name}(*args, {{axis}}, {{reverse}})"
        for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
    },
    **{name: f"lax.{name}(*args, *{{axes}}, {{index_dtype}})" for name in ("argmax", "argmin")},
    "cholesky": "lax.linalg.cholesky(*args, symmetrize_input=False)",
    "conv_general_dilated": "lax.conv_general_dilated(*args, {window_strides}, {padding}, "
    "{lhs_dilation}, {rhs_dilation}, {dimension_numbers}, {feature_group_count}, "
    "{batch_group_count}, {precision}, {preferred_element_type})",
}


class NoSource(Exception):
    pass


def body_of(op: Opaque) -> str:
    """An expression for the tuple of its results."""
    if op.has_effects or not all(isinstance(x.dtype, np.dtype) for x in (*op.args, *op.results)):
        raise NoSource
    if op.primitive in UNINITIALISED:
        return f"(jnp.zeros({op.result.shape}, '{op.result.dtype}'),)"
    if op.primitive == "scatter" and op.params["update_jaxpr"] is not None:
        raise NoSource
    if call := _CALLS.get(op.primitive):
        return f"({call.format_map(_Lazily(op.params.__getitem__))},)"
    for home, module in {"lax": lax, "lax.linalg": lax.linalg}.items():
        if primitive := vars(module).get(name := f"{op.primitive}_p"):
            own = "".join(f", {key}={source_of(x)}" for key, x in op.params.items())
            call = f"{home}.{name}.bind(*args{own})"
            return call if primitive.multiple_results else f"({call},)"
    raise NoSource


class _Lazily:
    """Only the parameters that a call names need to have source code."""

    def __init__(self, get: Callable[[str], Any]) -> None:
        self._get = get

    def __getitem__(self, key: str) -> str:
        return source_of(self._get(key))


def source_of(x: Any) -> str:
    kind = type(x).__name__
    if isinstance(x, np.generic):
        return source_of(x.item())
    if isinstance(x, float) and not np.isfinite(x):
        return f"float('{x}')"
    if x is None or type(x) in (bool, int, float, str):
        return repr(x)
    if isinstance(x, np.dtype):
        return f"jnp.dtype('{x}')"
    if type(x) in (tuple, list):
        return tuple_of(list(map(source_of, x)))
    if vars(lax).get(kind) is type(x) and isinstance(x, Enum):
        return f"lax.{kind}.{x.name}"
    if vars(lax).get(kind) is type(x) and isinstance(x, tuple):
        return f"lax.{kind}({', '.join(map(source_of, x))})"
    raise NoSource
