"""The rules of a call primitive, for a release that has no `register_call_primitive_rules`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.ad import Zero

from workbench.compat.jaxprs import expanded, open_jaxpr
from workbench.compat.private import private

_HOME = "jax._src.interpreters"
_USED = {
    "ad": "backward_pass is_undefined_primal jvp_jaxpr primitive_jvps primitive_transposes",
    "partial_eval": """custom_partial_eval_rules dce_jaxpr_consts dce_rules
        partial_eval_jaxpr_custom_rules partial_eval_jaxpr_nounits""",
}
ad, pe = (private(f"{_HOME}.{name}") for name in _USED)


def missing() -> str | None:
    paths = (f"{_HOME}.{module}.{x}" for module, names in _USED.items() for x in names.split())
    return next((path for path in paths if private(path) is None), None)


def register(primitive: core.Primitive) -> None:
    """All but its lowering and its batching rule."""
    rules = _Rules(primitive)
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, call_jaxpr, **_: core.jaxpr_as_fun(call_jaxpr)(*args))
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **params: (call_jaxpr.out_avals, call_jaxpr.effects)
    )
    ad.primitive_jvps[primitive] = rules.jvp
    ad.primitive_transposes[primitive] = rules.transpose
    pe.custom_partial_eval_rules[primitive] = rules.split
    pe.partial_eval_jaxpr_custom_rules[primitive] = rules.split_under_checkpoint
    pe.dce_rules[primitive] = rules.pruned
    primitive.to_lojax = rules.expand  # type: ignore[method-assign]


def as_jit(jaxpr: Any) -> core.JaxprEqn:
    """The equation of a `jit` that calls a closed jaxpr."""
    run = core.jaxpr_as_fun(jaxpr)
    (call,) = open_jaxpr(jax.make_jaxpr(jax.jit(lambda *xs: run(*xs)))(*jaxpr.in_avals))[0].eqns
    return call


class _Rules:
    def __init__(self, primitive: core.Primitive) -> None:
        self.primitive, self.bind = primitive, primitive.bind

    def expand(self, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
        return self.bind(*args, call_jaxpr=expanded(call_jaxpr), **params)

    def jvp(self, primals: Any, tangents: Any, call_jaxpr: Any, **params: Any) -> Any:
        moved = [not isinstance(x, Zero) for x in tangents]
        both, moving = ad.jvp_jaxpr(call_jaxpr, moved, False)
        found = self.bind(*primals, *compress(tangents, moved), call_jaxpr=both, **params)
        results, pushed = found[: len(moving)], iter(found[len(moving) :])
        zeros = (Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals)
        return results, [next(pushed) if x else zero for x, zero in zip(moving, zeros, strict=True)]

    def transpose(self, cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
        def transposed(known: list[Any], given: list[Any]) -> list[Any]:
            operands = [x if own is None else own for x, own in zip(args, known, strict=True)]
            seeds = [x if own is None else own for x, own in zip(cotangents, given, strict=True)]
            inner, consts = open_jaxpr(call_jaxpr)
            found = ad.backward_pass(inner, False, consts, operands, seeds)
            return [
                ct if own is None and not isinstance(ct, Zero) else None
                for ct, own in zip(found, known, strict=True)
            ]

        known = [None if ad.is_undefined_primal(x) else x for x in args]
        given = [None if isinstance(x, Zero) else x for x in cotangents]
        closed, shapes = jax.make_jaxpr(transposed, return_shape=True)(known, given)
        found = self.bind(*jax.tree.leaves((known, given)), call_jaxpr=closed, **params)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def split(self, trace: Any, *tracers: Any, call_jaxpr: Any, **params: Any) -> Any:
        """Into a call that runs now, and one that waits for the operands that are not known."""
        unknown = [not x.pval.is_known() for x in tracers]
        now, later, waits, _ = pe.partial_eval_jaxpr_nounits(call_jaxpr, unknown, False)
        known = [x.pval.get_known() for x in tracers if x.pval.is_known()]
        found, count = self.bind(*known, call_jaxpr=now, **params), waits.count(False)
        operands = [*map(trace.new_instantiated_const, found[count:]), *compress(tracers, unknown)]
        rest = {"call_jaxpr": later, **params}
        waiting = (
            trace.default_process_primitive(self.primitive, operands, rest)
            if any(waits) or later.effects
            else ()
        )
        sources = iter(found), iter(waiting)
        return [next(sources[x]) for x in waits]

    def split_under_checkpoint(self, saveable: Any, unknown: Any, present: Any, eqn: Any) -> Any:
        """There it is a plain `jit`."""
        call = as_jit(eqn.params["call_jaxpr"])
        plain = eqn.replace(primitive=call.primitive, params=call.params)
        return pe.partial_eval_jaxpr_custom_rules[call.primitive](saveable, unknown, present, plain)

    def pruned(self, used: Sequence[bool], *others: Any) -> Any:
        eqn = others[-1]
        if not any(used) and not eqn.effects:
            return [False] * len(eqn.invars), None
        if all(used):
            return [True] * len(eqn.invars), eqn
        inner, consts = open_jaxpr(eqn.params["call_jaxpr"])
        live, kept, needed = pe.dce_jaxpr_consts(inner, used)
        return needed, eqn.replace(
            invars=list(compress(eqn.invars, needed)),
            outvars=list(compress(eqn.outvars, used)),
            params=eqn.params
            | {"call_jaxpr": core.ClosedJaxpr(live, list(compress(consts, kept)))},
        )
