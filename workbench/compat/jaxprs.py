"""Reading jaxprs, their source lines, and the state of JAX's tracing."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend import core, source_info_util

from workbench.compat.private import private, switched_off

_SOURCE_INFO = "jax._src.source_info_util"
_EXPAND = "jax._src.interpreters.partial_eval.lower_jaxpr2"


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan equation's operands are constants, and how many are carries."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and the values of its constants, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", None) or ()


def equations(thing: Any) -> list[tuple[str, dict[str, Any], list[Any]]] | None:
    """If `thing` is a jaxpr: each equation's primitive, parameters, and numbered operands."""
    jaxpr, _ = open_jaxpr(thing)
    if not isinstance(jaxpr, core.Jaxpr):
        return None
    numbers: dict[Any, int] = {var: k for k, var in enumerate(jaxpr.invars)}

    def named(atoms: Sequence[Any]) -> list[Any]:
        return [
            str(x.val) if isinstance(x, core.Literal) else numbers.setdefault(x, len(numbers))
            for x in atoms
        ]

    found = [(e.primitive.name, e.params, named([*e.invars, *e.outvars])) for e in jaxpr.eqns]
    return [*found, ("return", {}, named(jaxpr.outvars))]


def is_plain_jit(eqn: core.JaxprEqn) -> bool:
    """Whether a jit equation says nothing of placement or layout, so that it can be inlined."""
    params = eqn.params
    if own_context(eqn) is not None:
        return False
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return all(type(s).__name__ == "UnspecifiedValue" for s in shardings) and not any(layouts)


def own_context(eqn: core.JaxprEqn) -> Any:
    """The metadata, placement and settings of an equation, or None if they are the caller's."""
    return None if eqn.ctx is type(eqn.ctx)() else eqn.ctx


def without_context(eqn: core.JaxprEqn) -> Any:
    return eqn.replace(ctx=type(eqn.ctx)())


def is_spread(aval: Any) -> bool:
    """Whether an array's type has an explicit sharding, or varies inside a `shard_map`."""
    manual = aval.manual_axis_type
    return any(aval.sharding.spec) or bool(manual.varying or manual.unreduced or manual.reduced)


def is_unset(parameter: Any) -> bool:
    """Under `pmap` or `vmap`, an equation may have a sharding that says nothing, and not None."""
    if isinstance(parameter, jax.sharding.NamedSharding):
        mesh = parameter.mesh
        return bool(mesh.empty or mesh.are_all_axes_manual) and not any(parameter.spec)
    return parameter is None


def name_of_class(params: Mapping[str, Any]) -> str | None:
    """For a primitive that JAX expands only under `jit`, that of the class that defines it."""
    return type(params["_prim"]).__name__.lower() if "_prim" in params else None


def _is_from(eqn: core.JaxprEqn, module: str) -> bool:
    is_call = eqn.primitive.name == "call_hi_primitive"
    return is_call and type(eqn.params["_prim"]).__module__.startswith(module)


def is_numpy_function(eqn: core.JaxprEqn) -> bool:
    """Whether it is one that some releases keep whole until then, such as `searchsorted`."""
    return _is_from(eqn, "jax._src.numpy.")


def holds_code(eqn: core.JaxprEqn) -> bool:
    """Whether an equation has a jaxpr, or a primitive that is defined by Python's methods."""
    return eqn.primitive.name.startswith("call_hi_") or any(core.jaxprs_in_params(eqn.params))


def is_unbatchable_draw(eqn: core.JaxprEqn) -> bool:
    """Whether it uses a generator that gives other numbers under `vmap`. Only threefry does not."""
    dtypes = (getattr(var.aval, "dtype", None) for var in eqn.invars)
    keys = (x for x in dtypes if x is not None and jax.numpy.issubdtype(x, jax.dtypes.prng_key))
    is_other = eqn.primitive.name.startswith("random_") and any(x.name != "key<fry>" for x in keys)
    return is_other or eqn.primitive.name == "rng_bit_generator"


def defined_at(function: Any) -> tuple[str, str, int]:
    """The name, file and line of the Python function behind a jaxpr or a derivative rule."""
    described = getattr(function.debug_info, "func_src_info", None) or ""
    name, _, place = described.partition(" at ")
    file, _, line = place.rpartition(":")
    return name, file, int(line) if line.isdigit() else 0


def is_jax_own(function: Any) -> bool:
    """Whether a jaxpr or a derivative rule comes from a function in JAX itself."""
    return defined_at(function)[1].startswith(os.path.dirname(jax.__file__) + os.sep)


def library_function(params: dict[str, Any]) -> str | None:
    """The name of a `custom_jvp` function, if both it and its rule are JAX's own."""
    jaxpr, _ = open_jaxpr(params["call_jaxpr"])
    name = defined_at(jaxpr)[0]
    own = is_jax_own(jaxpr) and is_jax_own(params["jvp_jaxpr_fun"])
    rewrapped = any(eqn.primitive.name == "custom_jvp_call" for eqn in jaxpr.eqns)
    return (
        name if own and not rewrapped and name in ("relu", "logaddexp", "relu6", "logit") else None
    )


def has_jax_own_rule(params: dict[str, Any]) -> bool:
    """Of a `custom_jvp` call. `defjvps` hides anyone's rules in a function of JAX's."""
    name, file, _ = defined_at(rule := params["jvp_jaxpr_fun"])
    is_hidden = name == "jvp" and os.path.basename(file) in ("custom_derivatives.py", "hijax.py")
    if not is_hidden:
        return is_jax_own(rule)
    jaxpr, _ = open_jaxpr(params["call_jaxpr"])
    return is_jax_own(jaxpr) and _is_declared_with_a_rule(jaxpr)


def _is_declared_with_a_rule(jaxpr: Any) -> bool:
    """A user may give a rule to a function of JAX's too, but its module does not then hold that."""
    name, file, _ = defined_at(jaxpr)
    module = Path(file).relative_to(Path(jax.__file__).parents[1]).with_suffix("")
    function = getattr(sys.modules.get(".".join(module.parts)), name, None)
    is_ruled = isinstance(function, jax.custom_jvp)
    inner = (
        eqn.params["call_jaxpr"] for eqn in equations_in(jaxpr) if "jvp_jaxpr_fun" in eqn.params
    )
    return is_ruled and all(defined_at(open_jaxpr(x)[0])[:2] != (name, file) for x in inner)


def user_frame(eqn: core.JaxprEqn) -> Any:
    """The innermost frame outside JAX that made `eqn`, with its columns, or None."""
    return private(f"{_SOURCE_INFO}.user_frame", lambda _: None)(eqn.source_info.traceback)


def user_frames(eqn: core.JaxprEqn) -> Iterator[Any]:
    """That frame, and then its callers."""
    yield from (private(f"{_SOURCE_INFO}.user_frames", lambda _: ())(eqn.source_info.traceback))


def hide_from_source_lines(path: str) -> None:
    """Operations that code in this file or folder makes get the line of its caller."""
    source_info_util.register_exclusion(path + os.sep * os.path.isdir(path))


def show_in_source_lines(folder: str) -> None:
    """Code in `folder` has lines of its own, though JAX may take it for the standard library's."""
    private(f"{_SOURCE_INFO}.register_inclusion", len)(folder + os.sep)


@contextmanager
def own_source_lines() -> Iterator[None]:
    """Operations get the lines that make them, and not that of the call that JAX is expanding."""
    state = private(f"{_SOURCE_INFO}._source_info_context") or SimpleNamespace(context=None)
    blank = source_info_util.SourceInfo(None, source_info_util.current_name_stack())
    before, state.context = state.context, blank
    try:
        yield
    finally:
        state.context = before


def rebind(eqn: core.JaxprEqn) -> Callable[..., list[Any]]:
    """A function that applies the equation's primitive, with its parameters, to new operands.

    It gets its caller's line. The equation's own may be of a function that JAX traced only once.
    """
    primitive, params, context = eqn.primitive, eqn.params, eqn.ctx

    def apply(*args: Any) -> list[Any]:
        with context.manager:
            out = primitive.bind(*args, **primitive.get_bind_params(params))
        return list(out) if primitive.multiple_results else [out]

    return apply


def weakly_typed(x: Any) -> Any:
    """`x` with the weak type that a Python number has."""
    return core.primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )


def split_tracers(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that first takes the traced values that it closed over; and those values."""
    jaxpr, consts = open_jaxpr(closed)
    traced = [isinstance(const, jax.core.Tracer) for const in consts]
    if not any(traced):
        return closed, []

    def run(lifted: list[Any], args: list[Any]) -> Any:
        given = iter(lifted)
        merged = [
            next(given) if flag else const for flag, const in zip(traced, consts, strict=True)
        ]
        return jax.core.eval_jaxpr(jaxpr, merged, *args)

    tracers = [const for flag, const in zip(traced, consts, strict=True) if flag]
    return jax.make_jaxpr(run)(tracers, [var.aval for var in jaxpr.invars]), tracers


def outside_any_trace() -> AbstractContextManager[Any]:
    """Within this, JAX computes at once, even when called from a function being traced."""
    return jax.core.eval_context()


def is_top_level() -> bool:
    """Whether no transformation of JAX's is under way, so that a jitted call compiles and runs."""
    return bool(core.get_opaque_trace_state() == _top_level())


@cache
def _top_level() -> Any:
    with outside_any_trace():
        return core.get_opaque_trace_state()


@contextmanager
def classic_primitives() -> Iterator[None]:
    """Within this, `custom_jvp` and `scan` make the equations that the passes know.

    Options of JAX's can give them others of the same meaning, which are opaque to us.
    """
    with switched_off("custom_jvp3"), switched_off("scan3"):
        yield


def checkpoint(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.checkpoint`, with the equation that the passes know."""

    def call(*args: Any) -> Any:
        with switched_off("remat3"):
            return jax.checkpoint(function, **options)(*args)

    return call


def equations_in(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations_in(inner)


def plain_code(eqn: core.JaxprEqn, platform: str) -> tuple[Any, list[int]] | None:
    """The jaxpr that gives the values of a call, and the positions of the operands that it takes.

    What the call says of derivatives, batching or other platforms is left out.
    """
    name, params, every = eqn.primitive.name, eqn.params, list(range(len(eqn.invars)))
    if name in ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"):
        return params.get("call_jaxpr") or params["jaxpr"], every
    if name == "custom_vmap_call":
        return params["call"], every
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, every[first : first + lengths.solve] + every[sum(lengths) :]
    if name == "cond" and (platforms := params.get("branches_platforms")):
        arms = zip(params["branches"], platforms, strict=True)
        return next(((x, every[1:]) for x, own in arms if own is None or platform in own), None)
    return None


def can_be_called_late(jaxpr: Any) -> bool:
    """Whether it only prints, if that, and a `call_primitive` can differentiate all of it."""
    inner = open_jaxpr(jaxpr)[0]
    can_expand = not inner.is_high or private(_EXPAND) is not None
    return jaxpr.effects <= _printing() and can_expand and _has_forward_rules(inner)


def can_run_twice(jaxpr: Any) -> bool:
    """Whether its only effects are prints, and the checks of `checkify`."""
    return all(x in _printing() or type(x).__name__ == "ErrorEffect" for x in jaxpr.effects)


@cache
def _printing() -> Any:
    with outside_any_trace():
        return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(print))().effects)


def _has_forward_rules(jaxpr: core.Jaxpr) -> bool:
    def has_one(eqn: core.JaxprEqn) -> bool:
        if inner := list(core.jaxprs_in_params(eqn.params)):
            return all(map(_has_forward_rules, inner))
        is_known = is_numpy_function(eqn) or _is_from(eqn, "jax._src.lax.control_flow.solves")
        return is_known or not eqn.primitive.is_high(*(x.aval for x in eqn.invars), **eqn.params)

    return not jaxpr.is_high or all(map(has_one, jaxpr.eqns))


def expanded(jaxpr: Any) -> Any:
    """A closed jaxpr, with each primitive that JAX expands only under `jit` expanded."""
    return private(_EXPAND)(jaxpr) if open_jaxpr(jaxpr)[0].is_high else jaxpr


def is_pruned_from(jaxpr: Any, earlier: Any) -> bool:
    """Whether it has the very operands and results of an earlier one, so lacks only dead code."""
    new, old = (open_jaxpr(x)[0] for x in (jaxpr, earlier))
    ports = ([*x.invars, None, *x.outvars] for x in (new, old))
    return all(a is b for a, b in zip_longest(*ports, fillvalue=object()))


def with_equations(jaxpr: Any, change: Callable[[core.JaxprEqn], core.JaxprEqn]) -> Any:
    """A jaxpr, closed or not, with each equation changed into one of the same meaning."""
    inner, _ = open_jaxpr(jaxpr)
    changed = inner.replace(eqns=list(map(change, inner.eqns)))
    return changed if inner is jaxpr else jaxpr.replace(jaxpr=changed)


def with_jaxprs(eqn: core.JaxprEqn, change: Callable[[Any], Any]) -> Any:
    """The same for the jaxprs among an equation's parameters."""

    def changed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(changed, x))
        return change(x) if isinstance(open_jaxpr(x)[0], core.Jaxpr) else x

    return eqn.replace(params={key: changed(x) for key, x in eqn.params.items()})


def in_scope(eqn: core.JaxprEqn, name: str) -> Any:
    """As if it had been made under `jax.named_scope(name)`."""
    info = eqn.source_info
    return eqn.replace(source_info=info.replace(name_stack=info.name_stack.extend(name)))


def scopes_of(eqn: core.JaxprEqn) -> str:
    return str(eqn.source_info.name_stack)
