"""What a workbench knows of the notebook that it is in: its names for things, and its changes."""

import ast
import inspect
import linecache
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from workbench.api.calls import Function, name_of, unbound
from workbench.api.data import unstaged
from workbench.api.guards.checks import Guards
from workbench.compiler.frontend import syntax

_MISSING = object()


def variable_for(value: Any) -> str | None:
    names = vars(sys.modules["__main__"]).items()
    return next((name for name, x in names if x is value and name[0] != "_"), None)


class Typed(NamedTuple):
    """An argument as it is typed in a cell, with what its names stood for."""

    text: str
    bound: dict[str, Any]

    @classmethod
    def of(cls, node: ast.expr, scope: Mapping[str, Any]) -> "Typed":
        paths = filter(_is_path, ast.walk(node))
        return cls(ast.unparse(node), {x: _meaning(x, scope) for x in map(ast.unparse, paths)})

    def holds(self, scope: Mapping[str, Any]) -> bool:
        pairs = ((_meaning(text, scope), x) for text, x in self.bound.items())
        return all(a is b or (inspect.ismethod(a) and a == b) for a, b in pairs)


def _is_path(node: ast.AST) -> bool:
    """Whether it is a name, or an attribute or an item of one, such as `models["a"].loss`."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_path(node.value)
    return _is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _meaning(path: str, scope: Mapping[str, Any]) -> Any:
    with suppress(Exception):
        return eval(path, dict(scope))
    return _MISSING


class Call:
    """Python for the function and the arguments that a workbench was given by the `frame`."""

    def __init__(self, f: Function, args: Sequence[Any], frame: FrameType | None) -> None:
        self._f, self._args, self._scope = f, args, frame.f_globals if frame else {}
        self._typed = [Typed.of(x, self._scope) for x in _arguments_in(frame)]

    def as_source(self, own: str) -> list[str]:
        """`own` is that for the workbench, which has them even if their names are bound anew."""
        f, typed = self._f, self._typed
        is_named = not (get_ipython() or typed) and unbound(f) is f
        name = variable_for(f) or (name_of(f) if is_named else f"{own}.f")
        found = [name, *(_variable(x) or f"{own}.args[{k}]" for k, x in enumerate(self._args))]
        if any(x.text.startswith("*") for x in typed):
            is_whole = typed[0].text[0] != "*" and all(x.holds(self._scope) for x in typed)
            return [x.text for x in typed] if is_whole else found
        pairs = zip(typed, found, strict=False)
        return [x.text if x.holds(self._scope) else other for x, other in pairs] or found


def _arguments_in(frame: FrameType | None) -> list[ast.expr]:
    """The positional arguments of the call that a cell is making."""
    if frame is None or frame.f_locals is not frame.f_globals:
        return []
    at = inspect.getframeinfo(frame, 0).positions
    with suppress(SyntaxError):
        for x in ast.walk(syntax.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(x, ast.Call) and at == (
                x.lineno,
                x.end_lineno,
                x.col_offset,
                x.end_col_offset,
            ):
                return x.args
    return []


def keywords_as_source(keywords: Mapping[str, Any], own: str) -> list[str]:
    """The same for a model's keyword arguments."""
    return [f"{key}={_variable(x) or f'{own}.keywords[{key!r}]'}" for key, x in keywords.items()]


def _variable(x: Any) -> str | None:
    """A number's variable is not told by its identity, and its value may be data."""
    return None if type(x) in (int, float, bool) else variable_for(x)


class Changes:
    """After each cell, it says if the function's name was set anew, or what it reads changed."""

    def __init__(self, f: Function, noticed: Callable[[str | None, bool], None]) -> None:
        """`noticed` gets the name if that was set anew, and whether something else has changed."""
        self._f, self._name, self._noticed = f, variable_for(f), weakref.WeakMethod(noticed)
        self._guards = Guards.on(unstaged(f))
        if (shell := get_ipython()) is not None:
            shell.events.register("post_run_cell", self.check)

    def close(self) -> None:
        shell = get_ipython()
        if shell is not None and self.check in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("post_run_cell", self.check)

    def check(self, *_: Any) -> None:
        if (noticed := self._noticed()) is None:
            return
        if self._name and vars(sys.modules["__main__"]).get(self._name, _MISSING) is not self._f:
            noticed(self._name, False)
            return
        if has_changed := bool(self._guards.changed()):
            self._guards = Guards.on(*self._guards.roots)
        noticed(None, has_changed)
