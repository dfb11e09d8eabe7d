"""A primitive that calls a function, and whose derivatives are more such calls."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Sequence[Any]]


def sealed_call(name: str) -> Callable[[Function, Sequence[Any], bool], list[Any]]:
    """From a function of arrays, its operands and whether 64-bit types are on, to its results.

    JAX's transformations see only the operands and the results.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def call(function: Function, args: Sequence[Any], x64: bool) -> list[Any]:
        # Under `jit`, it is traced once for its types, its derivatives and its lowering.
        traced = jax.jit(lambda *xs: list(function(*xs)))
        return list(primitive.bind(*args, function=traced, x64=x64))

    def run(*args: Any, function: Function, x64: bool) -> Any:
        with jax.enable_x64(x64):
            return function(*args)

    def result_types(*types: Any, function: Function, x64: bool) -> Any:
        with jax.enable_x64(x64):
            return jax.make_jaxpr(function)(*types).out_avals

    def lowering(ctx: Any, *args: Any, function: Function, x64: bool) -> Any:
        with jax.enable_x64(x64):
            return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    def jvp(primals: Any, tangents: Any, function: Function, x64: bool) -> Any:
        results = primitive.bind(*primals, function=function, x64=x64)
        moved = [not isinstance(x, ad.Zero) for x in tangents]
        types = [jax.typeof(x).to_tangent_aval() for x in results]
        moving = [x.dtype != jax.dtypes.float0 for x in types]

        def pushed(*args: Any) -> Any:
            point, directions = args[: len(moved)], args[len(moved) :]

            def of_moved(*some: Any) -> Any:
                return list(compress(function(*_merged(moved, some, point)), moving))

            return jax.jvp(of_moved, tuple(compress(point, moved)), directions)[1]

        found = call(pushed, [*primals, *compress(tangents, moved)], x64)
        return results, _merged(moving, found, list(map(ad.Zero, types)))

    def transpose(cotangents: Any, *args: Any, function: Function, x64: bool) -> Any:
        linear = list(map(ad.is_undefined_primal, args))
        fixed, nothing = [not x for x in linear], [None] * len(args)
        types = [x.aval for x in compress(args, linear)]
        given = [not isinstance(x, ad.Zero) for x in cotangents]
        if not any(given):
            return nothing

        def pulled(*operands: Any) -> Any:
            point = _merged(fixed, operands, nothing)

            def of_linear(*some: Any) -> Any:
                return list(compress(function(*_merged(linear, some, point)), given))

            return jax.linear_transpose(of_linear, *types)(list(operands[sum(fixed) :]))

        found = call(pulled, [*compress(args, fixed), *compress(cotangents, given)], x64)
        return _merged(linear, found, nothing)

    def batched(axis: Any, args: Any, dims: Any, function: Function, x64: bool) -> Any:
        if all(x is None for x in dims):
            results = primitive.bind(*args, function=function, x64=x64)
            return results, [None] * len(results)
        results = call(jax.vmap(function, tuple(dims)), args, x64)
        return results, [0] * len(results)

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batched
    return call


def _merged(flags: Sequence[bool], some: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the first of `some` in turn where a flag is set."""
    rest = iter(some)
    return [next(rest) if flag else x for flag, x in zip(flags, others, strict=True)]
