"""A function that is analysed again when something that it read has changed."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax

from workbench.api.calls import Function, name_of
from workbench.api.guards import lifting
from workbench.api.guards.checks import Guard, Guards, is_on_a_value
from workbench.api.guards.reads import Key
from workbench.api.staging import CoarseningWarning, Listener
from workbench.api.traced import Traced
from workbench.compiler.frontend.python.adapters import Adapter
from workbench.warning import warn

#: Takes a function, and one to tell of each of its traces. Gives it compiled.
Build = Callable[[Function, Listener], Function]

#: A value that has changed this often is likely to change again, and is made an argument.
_OFTEN = 2
#: After a change before each of this many calls in a row, compiling is not worth its time.
_RESTLESS = 8
#: JAX refuses some of what we take, such as a while loop in reverse mode, with one of these.
_REFUSALS = (TypeError, ValueError)


class _Version:
    """The function as compiled while its `guards` hold, with the `lifted` values as arguments."""

    def __init__(self, f: Function, build: Build, lifted: dict[Key, Guard]) -> None:
        self.guards, self.lifted, self.has_control_flow = Guards(), lifted, False
        self.source = lifting.Lifted(f, lifted) if lifted else f
        self.function = build(self.source, self._traced)

    def _traced(self, traced: Traced) -> None:
        self.guards |= traced.guards
        self.has_control_flow |= traced.has_control_flow


class Guarded(Adapter):
    """Its keyword `build` is a `Build`, and `plain` gives JAX's own equal of what that builds.

    If it `lifts`, a value that keeps changing becomes an argument.
    """

    def __init__(
        self, f: Function, build: Build, plain: Callable[[Function], Function], lifts: bool
    ) -> None:
        self._build, self._plain, self._lifts = build, plain, lifts
        self._version = _Version(f, build, {})
        self._changes, self._unliftable = Counter[Key](), set[Key]()
        self._changes_in_a_row = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process has no compiled code, and no guards on this one's objects."""
        return partial(Guarded, **self.keywords), (self.func,)

    def current(self) -> Any:
        """The compiled function for what is read now. Nothing may have been lifted."""
        if self._version.guards.changed():
            self._version = _Version(self.func, self._build, {})
        return self._version.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with suppress(*_REFUSALS):
                return self._plain(self.func)(*args, **kwargs)
        version = self._version
        if changed := version.guards.changed():
            version, before = self._renewed(changed), version
            # With no `jit`, a loop in Python could take far longer than compiling it does.
            if self._is_restless(changed) and not before.has_control_flow:
                version.guards = Guards.on(version.source, *before.guards.roots[1:])
                with suppress(*_REFUSALS):
                    return self._plain(self.func)(*args, **kwargs)
        else:
            self._changes_in_a_row = 0
        if not version.lifted:
            return version.function(*args, **kwargs)
        try:
            values = [guard.value() for guard in version.lifted.values()]
            return version.function(*args, **kwargs, **{lifting.KEYWORD: values})
        except Exception:
            plain = _Version(self.func, self._build, {})
        results = plain.function(*args, **kwargs)
        # Only now is it known that the fault was in the lifting, and not in the call.
        self._version = plain
        self._unliftable.update(version.lifted)
        return results

    def _renewed(self, changed: dict[Key, Guard]) -> _Version:
        self._changes.update(changed.keys())
        lifted = dict(self._version.lifted)
        for key, guard in changed.items():
            if self._lifts and self._changes[key] >= _OFTEN and key not in self._unliftable:
                with suppress(Exception):
                    if is_on_a_value(key) and lifting.can_be_an_argument(guard.value()):
                        lifted[key] = guard
        self._version = _Version(self.func, self._build, lifted)
        return self._version

    def _is_restless(self, changed: dict[Key, Guard]) -> bool:
        self._changes_in_a_row += 1
        if self._changes_in_a_row < _RESTLESS:
            return False
        if self._changes_in_a_row == _RESTLESS:
            warn(
                f"{name_of(self.func)} is not worth compiling while "
                f"{next(iter(changed.values())).label}, which it reads, changes before every call. "
                "Pass that as an argument",
                CoarseningWarning,
            )
        return True
