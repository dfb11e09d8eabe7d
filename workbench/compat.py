"""All that differs between supported JAX versions, and every private import of JAX."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import source_info_util as _source_info
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core, xla
from jax.interpreters import ad, batching, mlir
from jaxlib import _hlo  # type: ignore[attr-defined]

from workbench import devices

_hook_lock = threading.Lock()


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
    return None if eqn.ctx is _core.JaxprEqnContext() else eqn.ctx


def is_spread(aval: Any) -> bool:
    """Whether an array's type has an explicit sharding, or varies inside a `shard_map`."""
    manual = aval.manual_axis_type
    return any(aval.sharding.spec) or bool(manual.varying or manual.unreduced or manual.reduced)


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


def user_frame(eqn: core.JaxprEqn) -> Any:
    """The innermost frame outside JAX that made `eqn`, with its columns, or None."""
    return _source_info.user_frame(eqn.source_info.traceback)


def hide_from_source_lines(folder: str) -> None:
    """Operations that code in `folder` makes get the line of its caller."""
    _source_info.register_exclusion(folder + os.sep)


def show_in_source_lines(folder: str) -> None:
    """Code in `folder` has lines of its own, though JAX may take it for the standard library's."""
    _source_info.register_inclusion(folder + os.sep)


def rebind(eqn: core.JaxprEqn) -> Callable[..., list[Any]]:
    """A function that applies the equation's primitive, with its parameters, to new operands."""
    primitive, params, context = eqn.primitive, eqn.params, eqn.ctx
    traceback = eqn.source_info.traceback

    def apply(*args: Any) -> list[Any]:
        with _source_info.user_context(traceback), context.manager:
            out = primitive.bind(*args, **primitive.get_bind_params(params))
        return list(out) if primitive.multiple_results else [out]

    return apply


def in_one_kernel(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, in a call that XLA's CPU back end compiles whole where it would not unasked."""
    return _called(fn, args, inlineable="false", xla_cpu_small_call="true")


def in_one_thread(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for work on small arrays, in a call that XLA's CPU back end runs in order.

    Among large arrays, it would hand each tiny kernel to another thread.
    """
    return _called(fn, args, inlineable="false")


def _called(fn: Callable[..., Any], args: Sequence[Any], **attributes: str) -> Any:
    if devices.backend() != "cpu":
        return fn(*args)
    # Traced beforehand, so that the attributes go on the call and not on all that is inside it.
    closed, shapes = jax.make_jaxpr(jax.jit(fn), return_shape=True)(*args)
    jaxpr, consts = open_jaxpr(closed)
    (call,) = jaxpr.eqns
    env = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *jax.tree.leaves(args)), strict=True)
    )

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else env[atom]

    with set_xla_metadata(**attributes):
        results = call.primitive.bind(*map(read, call.invars), **call.params)
    env.update(zip(call.outvars, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))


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
    return bool(_core.trace_state_clean())


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """Within this, JAX's persistent cache is neither read nor written."""
    # Some releases remember whether it was on at the first compilation.
    compilation_cache.reset_cache()
    try:
        with _config.enable_compilation_cache(False):
            yield
    finally:
        compilation_cache.reset_cache()


@contextmanager
def editing_hlo(edit: Callable[[str], str]) -> Iterator[None]:
    """Within this, the text of each optimised CPU module goes through `edit`.

    The hook is global to the process, and JAX's persistent cache would skip it.
    """

    def transform(serialised: bytes) -> bytes | None:
        options = _hlo.HloPrintOptions()
        options.print_large_constants = True
        text = _hlo.HloModule.from_serialized_hlo_module_proto(serialised).to_string(options)
        edited = edit(text)
        if edited == text:
            return None
        return bytes(_hlo.hlo_module_from_text(edited).as_serialized_hlo_module_proto())

    with _hook_lock, compiling_afresh():
        xla.register_hlo_module_transformation(transform, name=__name__, platforms="cpu")
        try:
            yield
        finally:
            xla.clear_hlo_module_transformation(__name__, platforms="cpu")


def linear_primitive(
    name: str,
    *,
    apply: Callable[..., Any],
    result_types: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
) -> core.Primitive:
    """A primitive with its own transpose, which gets None for a cotangent known to be zero.

    Its lowering and its derivative are those of `apply`.
    """

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(lambda *args: apply(*args, **params), tuple(primals), tangents)

    def transposed(cotangents: Any, *args: Any, **params: Any) -> Any:
        known = [None if ad.is_undefined_primal(arg) else arg for arg in args]
        given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
        if all(ct is None for ct in given):
            return [None] * len(args)
        results = transpose(given, *known, **params)
        return [ct if arg is None else None for arg, ct in zip(known, results, strict=True)]

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(apply)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(apply, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
    batching.fancy_primitive_batchers[primitive] = lambda axis, args, dims, **params: batch(
        axis.size, args, dims, **params
    )
    return primitive


def wide_primitive(
    name: str, *, apply: Callable[..., Any], result_type: Callable[..., Any]
) -> core.Primitive:
    """A primitive that has 64-bit types inside and no derivative. Leading axes are lanes."""
    lowering = mlir.lower_fun(apply, multiple_results=False)

    def widely(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **params: Any) -> Any:
            with jax.enable_x64(True):
                return function(*args, **params)

        return call

    def batched(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
        rows = (batching.bdim_at_front(x, d, axis.size) for x, d in zip(args, dims, strict=True))
        return primitive.bind(*rows, **params), 0

    primitive = core.Primitive(name)
    primitive.def_impl(widely(apply))
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, widely(lowering))
    batching.fancy_primitive_batchers[primitive] = batched
    return primitive
