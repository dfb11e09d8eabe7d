"""Calling a function under `jit`, with each Python number traced where that keeps its meaning."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from workbench.api import launch
from workbench.api.calls import Call, has_wrappers, name_of, unwrapped
from workbench.api.data import WithData
from workbench.api.numbers import Arithmetic
from workbench.api.rebinding import Plans, can_share
from workbench.api.statics import Static
from workbench.api.templates import Way
from workbench.api.traced import Traced
from workbench.compiler.backends.call import KernelError
from workbench.compiler.frontend.python.session import ConversionError, NeedsValue
from workbench.compiler.pipeline.compilation import Compilation
from workbench.config import Config
from workbench.runtime.raising import CheckFailed
from workbench.warning import warn

Function = Callable[..., Any]
Listener = Callable[[Traced], None]

#: A number that has had this many values is likely to have more, and is worth tracing.
_MANY_VALUES = 3
_MOST_SIGNATURES = 1024
_UNSEEN = Arithmetic()


class CoarseningError(RuntimeError):
    """Coarsening failed for a function that JAX accepts, and `Config.strict` is set."""


class CoarseningWarning(UserWarning):
    """Coarsening failed, so JAX's own result is used: it is right, but no faster."""


class Untraceable(Exception):
    """The function raised when its arguments were traced. The cause is what it raised."""


@jax.tree_util.register_static
class _Beside:
    """What a trace found out. `jit` keeps it among the results."""

    def __init__(self, traced: Traced, results: Any) -> None:
        self.arithmetic, self.may_raise = traced.arithmetic, traced.may_raise
        self.is_wrapped = has_wrappers(results)


class Staged:
    """`staged` takes wrapped arguments, and gives wrapped results and their `Traced`.

    `plain` is JAX's own equal of it, with no `jit`, for a call that cannot be traced. `guarded` is
    told of each trace. With a `way`, a bound function shares its executables with others.
    """

    def __init__(
        self,
        f: Function,
        plain: Function,
        staged: Function,
        config: Config,
        guarded: Listener,
        way: Way | None,
    ) -> None:
        def named(args: Any, kwargs: Any, _: Static | None) -> Any:
            results, traced = staged(args, kwargs)
            guarded(traced)
            return results, _Beside(traced, results)

        self._name = named.__name__ = named.__qualname__ = name_of(f)
        self._plain, self._config, self._jitted = plain, config, launch.Jitted(named, config)
        self._plans = None
        if type(f) is WithData and way is not None and can_share(config):
            self._plans = Plans(f, way, guarded)
        #: By signature, what its numbers must pass; or None, if it cannot be traced.
        self._checks: dict[Any, Arithmetic | None] = {}
        self._values: dict[int, set[Any]] = {}

    def __call__(self, call: Call, setting: Static | None = None) -> Any:
        """`setting` is whatever else a trace may depend on."""
        try:
            return self._called(call, setting)
        except FloatingPointError as error:
            found = error
        # It is from `jax_debug_nans`, which has the user's line only if JAX runs the user's code.
        with suppress(TypeError, ValueError):
            self._plain(*call.args, **call.kwargs)
        found.add_note("wb.find_nan(f, *args) names the line, and the iteration of a loop.")
        raise found

    def _called(self, call: Call, setting: Static | None) -> Any:
        failures: dict[Any, Untraceable] = {}
        for traced in self._choices(call):
            arguments = *call.wrapped(traced), setting
            key = call.signature(arguments) if traced or self._checks else None
            try:
                if self._admits(key, arguments, [call.leaves[k] for k in traced]):
                    results = self._run(call, arguments)
                    break
            except Untraceable as error:
                failures[call.signature(arguments)] = error
        else:
            failure = failures.get(call.signature(arguments))
            results = without_tracing(partial(self._plain, *call.args, **call.kwargs), failure)
            if failure:
                fall_back(Compilation.start(self._name, self._config), failure)
        # Only now is it known that the fault was in the tracing, and not in `f` itself.
        self._checks.update(dict.fromkeys(failures))
        return results

    def _run(self, call: Call, arguments: Any) -> Any:
        """If a check fails, Python itself runs the call, for its own exception at its own line."""
        try:
            if (plan := self._plans and self._plans.of(arguments)) and plan.fitted:
                jitted, data = plan.fitted
                results, wrappers = jitted(*arguments[:2], data)
                may_raise, is_wrapped = plan.traced.may_raise, wrappers.value
            else:
                results, beside = self._jitted(*arguments)
                may_raise, is_wrapped = beside.may_raise, beside.is_wrapped
            results = jax.block_until_ready(results) if may_raise else results
            return unwrapped(results) if is_wrapped else results
        except Exception as error:
            if CheckFailed.__name__ not in str(error):
                raise
            failure = error
        try:
            return self._plain(*call.args, **call.kwargs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            raise failure from None

    def _choices(self, call: Call) -> Iterator[Collection[int]]:
        """Sets of numbers to trace, the largest first. Floats are traced unless they cannot be."""
        restless = []
        # A tuned config is for one program, and an integer is part of that.
        for k in call.numbers if self._config.program is None else ():
            if isinstance(call.leaves[k], np.ndarray):
                continue
            if len(values := self._values.setdefault(k, set())) < _MANY_VALUES:
                values.add(call.leaves[k])
            if len(values) == _MANY_VALUES:
                restless.append(k)
        both = tuple(sorted({*call.floats, *restless}))
        return iter(dict.fromkeys([both, tuple(restless), call.floats, ()]))

    def _admits(self, key: Any, arguments: Any, numbers: list[Any]) -> bool:
        if (check := self._checks.get(key, _UNSEEN)) is _UNSEEN:
            if not numbers:
                return True
            if len(self._checks) > _MOST_SIGNATURES:
                self._checks.clear()
            plan = self._plans and self._plans.of(arguments)
            found = (
                plan.traced if plan else self._jitted.nested.eval_shape(*arguments)[1]
            ).arithmetic
            check = self._checks[key] = None if found.wants_integers else found
        return check is not None and check.is_exact(numbers)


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
    if isinstance(error, KernelError) and error.__cause__ is not None:
        stage = "building a kernel"
    reason = f"{stage} failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    compilation.failure, compilation.module = reason, None
    if compilation.config.strict:
        raise CoarseningError(f"cannot coarsen {compilation.name}: {reason}") from error
    outcome = "runs its loops in XLA" if isinstance(error, KernelError) else "is left to JAX"
    warn(f"{compilation.name} {outcome}: {reason}", CoarseningWarning)
