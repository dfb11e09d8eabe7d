"""Equinox's loops and primitives, on which Diffrax, Lineax and Optimistix are built.

Each is recognised as the very object that the installed library has. Whatever is not found here,
as after a change in the library, is left to JAX.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import jax
from jax.extend import core

from workbench import compat
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import conjuncts
from workbench.compiler.ir.nodes import Op, Opaque, Value

_LIBRARIES = "diffrax", "equinox", "lineax", "optimistix"
_LOOP, _COMMON = "internal._loop.checkpointed", "internal._loop.common"
#: Rules that are by definition the derivative of their function's code. The first is reverse mode
#: through a while loop, and the second only marks the results of that loop that have no tangent.
_LOOP_RULE = _LOOP, "_checkpointed_while_loop.fn_wrapped.bwd"
_EXACT_RULES = _LOOP_RULE, (_LOOP, "_stop_gradient_on_unperturbed.fn.jvp")
_REFUSING_RULE = "_ad", "_nondifferentiable.jvp"
#: Beside those in Equinox's own registry, these primitives are lowered by their implementations.
_LOWERED_AS_RUN = (
    ("_unvmap", "unvmap_max_p"),
    ("internal._nontraceable", "nonbatchable_p"),
    ("internal._nontraceable", "nondifferentiable_backward_p"),
    ("internal._nontraceable", "nontraceable_p"),
)
_PURPOSES = {
    "loop": "the steps of the solver",
    "step": "the stages of one step",
    "save_ts_impl": "the times to save in one step",
}


def _found(module: str, path: str) -> Any:
    try:
        return attrgetter(path)(sys.modules[f"equinox.{module}"])
    except (KeyError, AttributeError):
        return None


def callers_frame(eqn: core.JaxprEqn) -> Any:
    """The innermost frame that made `eqn` outside JAX and these libraries, or None."""
    frame = compat.user_frame(eqn)
    if frame is None or "equinox" not in sys.modules:
        return frame
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    folders = tuple(folder + os.sep for module in modules for folder in module.__path__)
    if not frame.file_name.startswith(folders):
        return frame
    return next((x for x in compat.user_frames(eqn) if not x.file_name.startswith(folders)), None)


def _has_rule(eqn: core.JaxprEqn, *places: tuple[str, str]) -> bool:
    rules = compat.rules_of(eqn) if "equinox" in sys.modules else []
    return any(rule is _found(*place) for rule in rules for place in places)


def _traced(function: Callable[..., Any], eqn: core.JaxprEqn) -> Any:
    return jax.make_jaxpr(partial(function, **eqn.params))(*(x.aval for x in eqn.invars))


def _is_buffer_update(primitive: Any, params: dict[str, Any]) -> bool:
    """Each `vmap` wraps such a primitive in one more."""
    if primitive is _found("internal._primitive", "_vprim_p"):
        return _is_buffer_update(params["prim"], dict(params["params"]))
    return primitive is _found(_COMMON, "maybe_set_p")


def is_loop(eqn: core.JaxprEqn) -> bool:
    return _has_rule(eqn, _LOOP_RULE) and not eqn.effects


def purpose_of(eqn: core.JaxprEqn) -> str:
    """What one of these loops is for. Only this description depends on a name in the library."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    callers = (x for x in frames if f"{os.sep}diffrax{os.sep}" in x.file_name)
    name = next((x.function_name.rpartition(".")[2] for x in callers), "")
    return (
        f"it is Diffrax's loop over {_PURPOSES[name]}"
        if name in _PURPOSES
        else "it is Equinox's loop"
    )


def exact_code(eqn: core.JaxprEqn) -> Any:
    """A jaxpr with the values and the derivative of `eqn`, or None."""
    if _has_rule(eqn, *_EXACT_RULES) and not eqn.effects:
        return eqn.params["call_jaxpr"]
    return plain_code(eqn) if _is_buffer_update(eqn.primitive, eqn.params) else None


def implementation(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """That of a primitive with rules for every transformation, such as Lineax's `linear_solve`."""
    return (_found("internal._primitive", "_vprim_impl_registry") or {}).get(eqn.primitive)


def plain_code(eqn: core.JaxprEqn) -> Any:
    """A jaxpr with the values of one of these primitives, or None."""
    if function := implementation(eqn):
        return _traced(function, eqn)
    is_known = any(eqn.primitive is _found(*place) for place in _LOWERED_AS_RUN)
    return _traced(eqn.primitive.impl, eqn) if is_known else None


def is_mask(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is _found(_COMMON, "select_if_vmap_p")


def is_test(eqn: core.JaxprEqn) -> bool:
    return any(eqn.primitive is _found("_unvmap", f"unvmap_{x}_p") for x in ("any", "all"))


def translate(b: Builder, eqn: core.JaxprEqn, args: Sequence[Value]) -> list[Value] | None:
    """The operations for an equation that has its equal among ours, or None."""
    primitive = eqn.primitive
    if is_mask(eqn):
        return [b.emit("masked", *args)]
    if primitive is _found("_unvmap", "unvmap_any_p"):
        return [_any_member(b, *args)]
    if primitive is _found("_unvmap", "unvmap_all_p"):
        return [b.emit("not", _any_member(b, b.emit("not", *args)))]
    is_checked = primitive is _found("internal._nontraceable", "nonbatchable_p")
    if is_checked and eqn.params["allow_constant_across_batch"]:
        # This ends the test of a loop, which each member of a batch gives as one flag.
        for op in filter(None, (x.made_by("any_member") for x in conjuncts(*args))):
            op.params = {"is_scalar": True}
        return list(args)
    has_no_tangent = (
        x.is_const or x.made_by("stop_gradient") or not x.type.has_tangent for x in args
    )
    return list(args) if _has_rule(eqn, _REFUSING_RULE) and all(has_no_tangent) else None


def _any_member(b: Builder, flags: Value) -> Value:
    return b.emit("any_member", flags, is_scalar=not flags.shape)


def raising_function(op: Op) -> Callable[[Any], Any] | None:
    """If `op` is the call to the host in `error_if`, the function that raises for an index."""
    if not isinstance(op, Opaque) or len(op.args) != 1:
        return None
    function = getattr(op.params.get("callback"), "callback_func", None)
    wrapped = compat.closed_over(_found("_errors", "_error.fn.fun"))
    codes = (x for own in wrapped if callable(own) for x in own.__code__.co_consts)
    code = getattr(function, "__code__", None)
    return function if code and code.co_name == "raises" and any(x is code for x in codes) else None
