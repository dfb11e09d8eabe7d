"""The user's variable names, read from the source that a traced operation points to."""

import ast
import linecache
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.compiler.frontend import syntax

Span = tuple[int, int, int | None, int | None]
Name = str | None

#: A `checkpoint_name` that starts with this gives the variable that holds its operand.
NAME_MARK = "variable:"


class _Index(NamedTuple):
    assigned: dict[Span, list[Name]]
    returned: set[Span]
    functions: dict[int, list[ast.FunctionDef | ast.Lambda]]


def assigned_names(frames: Iterable[Any]) -> list[Name]:
    """The variables that receive the value of the expression at the first of `frames`, if any.

    What a function returns is received by its caller.
    """
    for frame in frames:
        span = frame.start_line, frame.start_column, frame.end_line, frame.end_column
        if span not in (index := _index_of(frame.file_name)).returned:
            return index.assigned.get(span, [])
    return []


def parameter_names(file: str, line: int) -> list[list[Name]]:
    """For each parameter of the function defined there, its name or those it is unpacked into."""
    functions = _index_of(file).functions.get(line, [])
    if len(functions) != 1:
        return []
    (function,) = functions
    unpacked = {
        node.value.id: _leaves(node.targets[0])
        for node in ast.walk(function)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name)
    }
    return [unpacked.get(arg.arg, [_name(arg.arg)]) for arg in function.args.args]


class _Lines:
    """A file's lines, as a key that changes when `linecache` reads the file again."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    def __hash__(self) -> int:
        return id(self.lines)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lines) and other.lines is self.lines


def _index_of(file: str) -> _Index:
    lines = linecache.getlines(file)
    return _parsed(_Lines(lines)) if lines else _Index({}, set(), {})


@lru_cache(maxsize=64)
def _parsed(source: _Lines) -> _Index:
    index = _Index({}, set(), {})
    try:
        tree = syntax.parse("".join(source.lines))
    except (SyntaxError, ValueError):
        return index
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            _note(index, node.targets[0], node.value)
        elif isinstance(node, ast.AnnAssign) and node.value is not None:
            _note(index, node.target, node.value)
        elif isinstance(node, ast.AugAssign):
            _note(index, node.target, node)
        elif isinstance(node, ast.Return) and node.value is not None:
            index.returned.add(_span(node.value))
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            index.functions.setdefault(node.lineno, []).append(node)
    return index


def _note(index: _Index, target: ast.expr, value: ast.expr | ast.stmt) -> None:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for part, item in zip(target.elts, value.elts, strict=False):
            _note(index, part, item)
    else:
        index.assigned[_span(value)] = _leaves(target)


def _span(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _leaves(target: ast.expr) -> list[Name]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _leaves(part)]
    return [_name(target.id) if isinstance(target, ast.Name) else None]


def _name(identifier: str) -> Name:
    return identifier if identifier.strip("_") else None
