"""`grad`, `value_and_grad` and `coarsen`.

Each returns a function that is jitted inside, and the analysis happens while `jit` traces. So it is
done once for each signature, and composes with JAX's other transformations.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api.calls import Traced, name_of, trace, typed_like, unwrapped, wrapped
from workbench.config import Config, ConfigMismatch, checked
from workbench.frontend.primitives import strong
from workbench.frontend.python.session import ConversionError, NeedsValue
from workbench.pipeline import launch
from workbench.pipeline.compilation import Compilation, unobserved
from workbench.runtime.tangents import Perturbed, is_real

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class CoarseningError(RuntimeError):
    """Coarsening failed for a function that JAX accepts, and `Config.strict` is set."""


class CoarseningWarning(UserWarning):
    """Coarsening failed, so JAX's own result is used: it is right, but no faster."""


class Untraceable(Exception):
    """The function raised when its arguments were traced. The cause is what it raised."""


def grad(
    f: Function, argnums: Argnums = 0, has_aux: bool = False, *, config: Config | None = None
) -> Function:
    """The gradient of `f`, as `jax.grad` gives it, from a coarsened derivative.

    Like a jitted function, `f` is traced once for each signature, so what it reads from globals is
    fixed at the first call. Python integers and strings among its arguments join the signature.
    """
    return _differentiated(jax.grad, f, argnums, has_aux, checked(config))


def value_and_grad(
    f: Function, argnums: Argnums = 0, has_aux: bool = False, *, config: Config | None = None
) -> Function:
    """The value and gradient of `f`, as `jax.value_and_grad` gives them. See `grad`."""
    return _differentiated(jax.value_and_grad, f, argnums, has_aux, checked(config))


def coarsen(f: Function, *, config: Config | None = None) -> Function:
    """`f` itself, coarsened, for `jax.grad`, optax or NumPyro to differentiate.

    Its derivative is worked out when JAX first asks for it, for just the arguments that vary.
    """
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    settings = checked(config)
    return _staged(f, f, functools.partial(_coarsened, f, settings), settings, lambda args: set())


def differentiated_positions(argnums: Argnums, args: Sequence[Any]) -> set[int]:
    """Those that are out of range are left out, for JAX to complain of."""
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    return {k % len(args) for k in map(operator.index, numbers) if -len(args) <= k < len(args)}


def _differentiated(
    transform: Function, f: Function, argnums: Argnums, has_aux: bool, config: Config
) -> Function:
    plain = transform(f, argnums, has_aux)

    def staged(args: Any, kwargs: Any) -> Any:
        return differentiate(
            lambda g: transform(g, argnums, has_aux), f, args, kwargs, argnums, config
        )

    return _staged(f, plain, staged, config, functools.partial(differentiated_positions, argnums))


def wrapped_call(args: Any, kwargs: Any, positions: set[int], numbers_too: bool) -> tuple[Any, Any]:
    own = (
        wrapped(arg, numbers_too=numbers_too and k not in positions) for k, arg in enumerate(args)
    )
    return tuple(own), wrapped(kwargs, numbers_too=numbers_too)


def _staged(
    f: Function, plain: Function, staged: Function, config: Config, positions: Function
) -> Function:
    """Call `staged` under `jit`. If `f` needs the values of its floats, they join the signature."""

    def named(args: Any, kwargs: Any) -> Any:
        return staged(args, kwargs)

    named.__name__ = named.__qualname__ = name_of(f)
    jitted = launch.jitted(named, config)
    #: The signatures that could not be traced, so that no call tries them again.
    untraceable: set[Any] = set()

    @functools.wraps(f, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        failures: dict[Any, Untraceable] = {}
        for numbers_too in (False, True):
            call = wrapped_call(args, kwargs, positions(args), numbers_too)
            if (untraceable or failures) and launch.signature(call) in {*untraceable, *failures}:
                continue
            try:
                results = unwrapped(jitted(*call))
                break
            except Untraceable as error:
                failures[launch.signature(call)] = error
        else:
            failure = failures.popitem()[1] if failures else None
            results = without_tracing(functools.partial(plain, *args, **kwargs), failure)
            if failure:
                fall_back(Compilation.start(name_of(f), config), failure)
                untraceable.add(launch.signature(call))
        # Only now is it known that the fault was in the tracing, and not in `f` itself.
        untraceable.update(failures)
        return results

    return function


def without_tracing(run: Callable[[], Any], failure: Untraceable | None) -> Any:
    """`run()`, which is JAX with no `jit`, unless the failure to trace is the thing to report."""
    cause = failure and failure.__cause__
    if isinstance(cause, ConversionError) and not isinstance(cause, NeedsValue):
        raise cause from cause.__cause__
    try:
        return run()
    except Exception as error:
        if isinstance(cause, NeedsValue) and type(error).__module__.startswith("jax"):
            raise cause from cause.__cause__
        raise


def fall_back(compilation: Compilation, error: BaseException) -> None:
    """Note why JAX's own result is used, and warn of it; or raise, if the config is strict."""
    stage = compilation.context.stage
    if isinstance(error, Untraceable) and error.__cause__ is not None:
        stage, error = "tracing", error.__cause__
    reason = f"{stage} failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    compilation.failure, compilation.module = reason, None
    if compilation.config.strict:
        raise CoarseningError(f"cannot coarsen {compilation.name}: {reason}") from error
    warnings.warn(f"{compilation.name} is left to JAX: {reason}", CoarseningWarning, stacklevel=3)


def _traced(f: Function, args: Any, kwargs: Any, config: Config) -> Traced:
    try:
        # `f` may call `grad` itself, and that compilation is not the one being watched.
        with unobserved():
            traced = trace(f, args, kwargs)
    except Exception as error:
        raise Untraceable from error
    check_program(config, traced, f)
    return traced


def check_program(config: Config, traced: Traced, f: Function) -> None:
    if config.program is not None and config.program not in traced.fingerprints:
        raise ConfigMismatch(
            f"the config was tuned for {config.program}, and {name_of(f)} at these shapes and "
            f"dtypes is {traced.fingerprint}. Tune it, or apply what still fits with "
            "dataclasses.replace(config, program=None)"
        )


def _scheduled(compilation: Compilation, run: Callable[[], Any]) -> Any:
    """`run()`, laid out, fused and tiled as the config says."""
    if not compilation.schedules:
        return run()
    closed, shapes = jax.make_jaxpr(run, return_shape=True)()
    jaxpr, tracers = compat.split_tracers(closed)
    if (module := compilation.schedule(jaxpr)) is None:
        flat = jaxpr_as_fun(jaxpr)(*tracers)
    else:
        flat = typed_like(jaxpr, module.load()(*map(strong, tracers)))
    return jax.tree.unflatten(jax.tree.structure(shapes), flat)


def _loaded(
    compilation: Compilation, traced: Traced, active: Sequence[bool], **options: bool
) -> Function:
    if not compilation.coarsens():
        return _as_traced(traced)
    run = compilation.run(traced.jaxpr, traced.names, active, **options).load()
    compilation.context.stage = "running the generated code"
    return lambda *inputs: list(run(*map(strong, inputs)))


def _as_traced(traced: Traced) -> Function:
    function: Function = jaxpr_as_fun(traced.jaxpr)
    return function


def differentiate(
    transform: Function, f: Function, args: Any, kwargs: Any, argnums: Argnums, config: Config
) -> Any:
    """`transform(f)` at traced, wrapped arguments, by way of the coarsened `f` if possible."""
    traced = _traced(f, args, kwargs, config)
    positions = differentiated_positions(argnums, args)
    active = traced.active(positions)
    compilation = Compilation.start(name_of(f), config)

    def applied(function: Function) -> Any:
        return wrapped(transform(function)(*unwrapped(args), **unwrapped(kwargs)))

    def standing_in(flat: Function) -> Function:
        def function(*given: Any, **_: Any) -> Any:
            own = tuple(wrapped(given[k]) if k in positions else arg for k, arg in enumerate(args))
            return unwrapped(traced.outputs(flat(*traced.inputs(own, kwargs))))

        return function

    def ours() -> Any:
        function = standing_in(_loaded(compilation, traced, active, alone=True))
        return _scheduled(compilation, lambda: applied(function))

    def theirs() -> Any:
        try:
            return applied(f)
        except jax.errors.JAXTypeError:
            # It has Python control flow, which only the conversion can trace.
            return applied(standing_in(_as_traced(traced)))

    return _or_jax(compilation, ours, theirs)


def _or_jax(compilation: Compilation, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
    """If JAX fails too, the fault is in the user's code, and JAX's error is the one to raise."""
    try:
        # A trace of its own, so that a failure leaves no stray effect in the enclosing one.
        return jax.jit(ours, inline=True)()
    except Exception as error:
        failure = error
    results = theirs()
    fall_back(compilation, failure)
    return results


def _coarsened(f: Function, config: Config, args: Any, kwargs: Any) -> Any:
    traced = _traced(f, args, kwargs, config)
    inputs = traced.inputs(args, kwargs)
    failed = False

    def run(use: Callable[[Function], Any], active: Sequence[bool], derivative: bool) -> Any:
        nonlocal failed
        if failed:
            return use(_as_traced(traced))
        compilation = Compilation.start(name_of(f), config)

        def ours() -> Any:
            flat = _loaded(compilation, traced, active, derivative=derivative)
            return use(flat) if derivative else _scheduled(compilation, lambda: use(flat))

        results = _or_jax(compilation, ours, lambda: use(_as_traced(traced)))
        failed = compilation.failure is not None
        return results

    real = [hasattr(x, "dtype") and is_real(x) for x in inputs]
    if traced.jaxpr.effects:
        # A custom derivative may not have effects, so this one is derived for every argument.
        return traced.outputs(run(lambda flat: flat(*inputs), real, True))

    @jax.custom_jvp
    def function(*inputs: Any) -> Any:
        return run(lambda flat: list(map(strong, flat(*inputs))), real, False)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moved = Perturbed.among(tangents)
        return run(lambda flat: moved.jvp(flat, primals, tangents), moved.flags, True)

    function.defjvp(jvp, symbolic_zeros=True)
    return traced.outputs(function(*inputs))
