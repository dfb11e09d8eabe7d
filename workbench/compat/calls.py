"""A primitive that calls a jaxpr. Each transformation of JAX's makes it into more of itself."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax._src.ad_util import Zero
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.extend import core
from jax.interpreters import mlir

from workbench.compat.jaxprs import expanded, open_jaxpr


class Destination(NamedTuple):
    """What a call is being lowered for."""

    platforms: tuple[str, ...]
    #: The code is to be saved, and perhaps run in another process.
    is_exported: bool = False
    #: XLA will divide its arrays among several devices.
    is_partitioned: bool = False


def _destination(ctx: Any) -> Destination:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if mesh := getattr(axes, "mesh", None):
        is_partitioned = any(n > 1 and x not in axes.manual_axes for x, n in mesh.shape.items())
    else:
        is_partitioned = getattr(axes, "num_devices", 1) > 1
    platforms = tuple(ctx.platforms or module.platforms)
    return Destination(platforms, module.lowering_parameters.for_export, is_partitioned)


def call_primitive(name: str, lowered: Callable[..., Callable[..., Any]]) -> core.Primitive:
    """Its parameter `jaxpr` is closed. From the destination and the parameters, `lowered` gives the
    function that is lowered in its place."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def lowering(ctx: Any, *args: Any, **params: Any) -> Any:
        function = lowered(_destination(ctx), **params)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    primitive.def_impl(lambda *args, jaxpr, **_: core.jaxpr_as_fun(jaxpr)(*args))
    primitive.def_effectful_abstract_eval(
        lambda *_, jaxpr, **params: (jaxpr.out_avals, jaxpr.effects)
    )
    mlir.register_lowering(primitive, lowering)
    rules = _Rules(primitive)
    ad.primitive_jvps[primitive] = rules.jvp
    ad.primitive_transposes[primitive] = rules.transpose
    batching.fancy_primitive_batchers[primitive] = rules.batch
    pe.custom_partial_eval_rules[primitive] = rules.split
    pe.partial_eval_jaxpr_custom_rules[primitive] = rules.split_under_checkpoint
    pe.dce_rules[primitive] = rules.pruned
    primitive.to_lojax = rules.expand  # type: ignore[method-assign]
    return primitive


class _Rules:
    def __init__(self, primitive: core.Primitive) -> None:
        self.primitive, self.bind = primitive, primitive.bind

    def expand(self, *args: Any, jaxpr: Any, **params: Any) -> Any:
        return self.bind(*args, jaxpr=expanded(jaxpr), **params)

    def jvp(self, primals: Any, tangents: Any, jaxpr: Any, **params: Any) -> Any:
        moved = [not isinstance(x, Zero) for x in tangents]
        both, moving = ad.jvp_jaxpr(jaxpr, moved, False)
        found = self.bind(*primals, *compress(tangents, moved), jaxpr=both, **params)
        results, pushed = found[: len(moving)], iter(found[len(moving) :])
        zeros = (Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
        return results, [next(pushed) if x else zero for x, zero in zip(moving, zeros, strict=True)]

    def transpose(self, cotangents: Any, *args: Any, jaxpr: Any, **params: Any) -> Any:
        def transposed(known: list[Any], given: list[Any]) -> list[Any]:
            operands = [x if own is None else own for x, own in zip(args, known, strict=True)]
            seeds = [x if own is None else own for x, own in zip(cotangents, given, strict=True)]
            inner, consts = open_jaxpr(jaxpr)
            found = ad.backward_pass(inner, False, consts, operands, seeds)
            return [
                ct if own is None and not isinstance(ct, Zero) else None
                for ct, own in zip(found, known, strict=True)
            ]

        known = [None if ad.is_undefined_primal(x) else x for x in args]
        given = [None if isinstance(x, Zero) else x for x in cotangents]
        closed, shapes = jax.make_jaxpr(transposed, return_shape=True)(known, given)
        found = self.bind(*jax.tree.leaves((known, given)), jaxpr=closed, **params)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def batch(self, axis: Any, args: Any, dims: Any, jaxpr: Any, **params: Any) -> Any:
        batched, out_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
        return self.bind(*args, jaxpr=batched, **params), out_dims

    def split(self, trace: Any, *tracers: Any, jaxpr: Any, **params: Any) -> Any:
        """Into a call that runs now, and one that waits for the operands that are not known."""
        unknown = [not x.pval.is_known() for x in tracers]
        now, later, waits, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
        known = [x.pval.get_known() for x in tracers if x.pval.is_known()]
        found, count = self.bind(*known, jaxpr=now, **params), waits.count(False)
        operands = [*map(trace.new_instantiated_const, found[count:]), *compress(tracers, unknown)]
        rest = {"jaxpr": later, **params}
        waiting = (
            trace.default_process_primitive(self.primitive, operands, rest)
            if any(waits) or later.effects
            else ()
        )
        sources = iter(found), iter(waiting)
        return [next(sources[x]) for x in waits]

    def split_under_checkpoint(self, saveable: Any, unknown: Any, present: Any, eqn: Any) -> Any:
        """There it is a plain `jit`."""
        run = core.jaxpr_as_fun(eqn.params["jaxpr"])
        called = jax.make_jaxpr(jax.jit(lambda *xs: run(*xs)))(*eqn.params["jaxpr"].in_avals)
        (call,) = open_jaxpr(called)[0].eqns
        plain = eqn.replace(primitive=call.primitive, params=call.params)
        return pe.partial_eval_jaxpr_custom_rules[call.primitive](saveable, unknown, present, plain)

    def pruned(self, used: Sequence[bool], *others: Any) -> Any:
        eqn = others[-1]
        if not any(used) and not eqn.effects:
            return [False] * len(eqn.invars), None
        if all(used):
            return [True] * len(eqn.invars), eqn
        inner, consts = open_jaxpr(eqn.params["jaxpr"])
        live, kept, needed = pe.dce_jaxpr_consts(inner, used)
        return needed, eqn.replace(
            invars=list(compress(eqn.invars, needed)),
            outvars=list(compress(eqn.outvars, used)),
            params=eqn.params | {"jaxpr": core.ClosedJaxpr(live, list(compress(consts, kept)))},
        )
