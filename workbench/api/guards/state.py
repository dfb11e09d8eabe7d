"""State that a function keeps in Python. Compiled, it would read and change that only once."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import jax

from workbench.api.guards.checks import Guards
from workbench.compiler.frontend.python.heap import Heap
from workbench.compiler.frontend.python.integers import is_traced
from workbench.compiler.frontend.python.session import NeedsValue, StateFound, current, here
from workbench.compiler.frontend.python.source import is_library_module
from workbench.compiler.frontend.python.streams import Draws, is_alone
from workbench.compiler.frontend.python.tracing import as_users

T = TypeVar("T")


class KeepsState(NeedsValue):
    """The function has an effect in Python that each call must have again."""


_is_tracing = ContextVar("is_tracing", default=False)


def is_tracing() -> bool:
    """Whether the function is being run under the watchers here."""
    return _is_tracing.get()


def without_state(trace: Callable[[], T], contents: Callable[[T], Any], *roots: Any) -> T:
    """`trace()`, or `KeepsState` if the next call of what `roots` reach could differ.

    `contents` gives all that a trace computes. After any error, what the call read is put back.
    """
    with as_users(roots[0]):
        heap = Heap(*roots)
    draws, guards = Draws(heap.streams.generators), Guards.on(*roots)
    token = _is_tracing.set(True)
    try:
        traced = trace()
        if heap.streams.has_advanced:
            raise StateFound.of("an iterator")
        if draws and threading.active_count() == 1:
            raise StateFound.of("a random generator")
        if draws or guards.changed():
            # It may only have filled a cache, or another thread may have made the change.
            _check_repeats(trace, contents, contents(traced), Guards.on(*roots))
        return traced
    except (Exception, StateFound) as error:
        if guards.changed():
            heap.restore()
            guards.restore_arrays()
        if isinstance(error, StateFound):
            if is_alone():
                draws.undo()
            raise KeepsState(*error.args) from None
        raise
    finally:
        _is_tracing.reset(token)


def _check_repeats(
    trace: Callable[[], T], contents: Callable[[T], Any], first: Any, guards: Guards
) -> None:
    again = contents(trace())
    for guard in guards.changed().values():
        raise StateFound.of(guard.label)
    if again != first:
        raise StateFound.of("a random generator, or other state that it reads")


@contextmanager
def watching_objects(*roots: Any) -> Iterator[None]:
    """For the user's own objects that `roots` reach: none may be given a traced array."""
    heap = Heap(*roots)
    try:
        yield
    finally:
        changes = heap.changes().items()
        users = (x for x in changes if x[0].holder.thing is not current().failed)
        if kept := [place for place, x in users if any(map(is_traced, _leaves(x).values()))]:
            heap.restore()
            raise StateFound.of(kept[0])


def _leaves(tree: Any) -> dict[Any, Any]:
    try:
        return dict(jax.tree.leaves_with_path(tree))
    except (TypeError, ValueError):
        # Such as a dict whose keys cannot be sorted.
        return {}


@contextmanager
def watching_arguments(arguments: dict[str, Any]) -> Iterator[None]:
    """For pytrees by their names. The function has copies, so the caller would see no change."""
    before, again = _leaves(arguments), _leaves(arguments)
    yield
    after = _leaves(arguments)
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if new is not old and old is again.get(path) and (path in before or is_traced(new)):
            raise StateFound.of(path[0].key + jax.tree_util.keystr(path[1:]))


class _Stack(NamedTuple):
    """A global of a library that can hold its handlers or scopes: a list, or a thread's lists."""

    package: str
    name: str
    holder: Any

    @property
    def is_in_use(self) -> bool:
        holder = self.holder
        lists = vars(holder).values() if isinstance(holder, threading.local) else [holder]
        tops = (each[-1] for each in lists if isinstance(each, list | deque) and each)
        return any(map(self._is_handler, tops))

    def _is_handler(self, item: Any) -> bool:
        """The user's own may derive from one of the library's."""
        packages = (kind.__module__.partition(".")[0] for kind in type(item).__mro__)
        return self.package in packages and not isinstance(item, type)


@lru_cache(maxsize=1)
def _stacks(module_count: int) -> list[_Stack]:
    """Those of the installed packages that are built on JAX."""
    modules = {name: getattr(x, "__dict__", {}) for name, x in list(sys.modules.items())}
    packages = {name.partition(".")[0] for name, own in modules.items() if own.get("jax") is jax}
    packages = set(filter(is_library_module, packages - {"jax", "jaxlib", "workbench"}))
    found = (
        _Stack(package, name, value)
        for module, own in modules.items()
        if (package := module.partition(".")[0]) in packages
        for name, value in list(own.items())
        if issubclass(type(value), list | deque | threading.local) and not name.startswith("__")
    )
    return list({(id(each.holder), each.name): each for each in found}.values())


def handlers_in_use() -> frozenset[tuple[str, str]]:
    """The package and name of each stack that a caller has put something on."""
    return frozenset(each[:2] for each in _stacks(len(sys.modules)) if each.is_in_use)


@contextmanager
def watching_handlers() -> Iterator[None]:
    """For the handlers that a caller has set up. It stops the code that is about to use them."""
    in_use, profiler = handlers_in_use(), sys.getprofile()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        for package, name in in_use if event == "call" else ():
            module = frame.f_globals.get("__name__", "")
            if name in frame.f_code.co_names and module.partition(".")[0] == package:
                raise StateFound(
                    f"this uses the handlers or scopes of {package} that its caller set up, and "
                    "compiled code would do so only once. Keep such calls outside, and coarsen the "
                    "pure function that does the arithmetic",
                    here(),
                )

    # A profiler written in C could not be put back.
    if not in_use or not (profiler is None or callable(profiler)):
        yield
        return
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(profiler)


@contextmanager
def with_own_handlers() -> Iterator[None]:
    """For code that sets up every handler it uses, though its library's stack is never empty."""
    profiler = sys.getprofile()
    if getattr(profiler, "__module__", None) == __name__:
        sys.setprofile(None)
    try:
        yield
    finally:
        if sys.getprofile() is not profiler:
            sys.setprofile(profiler)
