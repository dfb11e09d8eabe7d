"""What a workbench knows of the notebook that it is in: its names for things, and its changes."""

import ast
import inspect
import linecache
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from IPython.core.getipython import get_ipython

from workbench.api.calls import Function, name_of, unbound
from workbench.api.data import unstaged
from workbench.api.guards.checks import Guards
from workbench.compiler.frontend import syntax

_MISSING = object()


def variable_for(value: Any) -> str | None:
    names = vars(sys.modules["__main__"]).items()
    return next((name for name, x in names if x is value and name[0] != "_"), None)


def call_in(frame: FrameType | None) -> list[str] | None:
    """The positional arguments of the call that a cell is making, as they are typed there."""
    if frame is None or frame.f_locals is not frame.f_globals:
        return None
    at, text = (
        inspect.getframeinfo(frame, 0).positions,
        linecache.getlines(frame.f_code.co_filename),
    )
    try:
        calls = [x for x in ast.walk(syntax.parse("".join(text))) if isinstance(x, ast.Call)]
    except SyntaxError:
        return None
    for x in calls:
        if at == (x.lineno, x.end_lineno, x.col_offset, x.end_col_offset) and x.args:
            return list(map(ast.unparse, x.args))
    return None


def call_as_source(
    f: Function, args: Sequence[Any], typed: list[str] | None, own: str
) -> list[str]:
    """Python for the function and its arguments. `own` is that for the workbench that has them."""
    if typed and not typed[0].startswith("*"):
        return typed
    name = variable_for(f) or (f"{own}.f" if get_ipython() or unbound(f) is not f else name_of(f))
    return [name, *(x or f"{own}.args[{k}]" for k, x in enumerate(map(_variable, args)))]


def keywords_as_source(keywords: Mapping[str, Any], own: str) -> list[str]:
    """The same for a model's keyword arguments."""
    return [f"{key}={_variable(x) or f'{own}.keywords[{key!r}]'}" for key, x in keywords.items()]


def _variable(x: Any) -> str | None:
    """A number's variable is not told by its identity, and its value may be data."""
    return None if type(x) in (int, float, bool) else variable_for(x)


class Changes:
    """After each cell, it says if the function's name was set anew, or what it reads changed."""

    def __init__(self, f: Function, changed: Callable[[str, bool], None]) -> None:
        self._f, self._name, self._changed = f, variable_for(f), weakref.WeakMethod(changed)
        self._guards = Guards.on(unstaged(f))
        if (shell := get_ipython()) is not None:
            shell.events.register("post_run_cell", self.check)

    def close(self) -> None:
        if (shell := get_ipython()) is not None and self.check in shell.events.callbacks[
            "post_run_cell"
        ]:
            shell.events.unregister("post_run_cell", self.check)

    def check(self, *_: Any) -> None:
        if (changed := self._changed()) is None:
            return
        if self._name and vars(sys.modules["__main__"]).get(self._name, _MISSING) is not self._f:
            self.close()
            changed(self._name, True)
            return
        if found := self._guards.changed():
            self._guards = Guards.on(*self._guards.roots)
            changed(next(iter(found.values())).label, False)
