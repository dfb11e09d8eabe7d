"""Whose code a function is, and its syntax tree."""

import __future__

import ast
import copy
import glob
import linecache
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from workbench.compiler.frontend import syntax

Definition = ast.FunctionDef | ast.Lambda

_PACKAGE = str(Path(__file__).parents[3]) + os.sep
_GALLERY = os.path.join(_PACKAGE, "gallery") + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
#: The module that a warning of `ast.parse` is said to come from.
_PARSED = re.compile("<unknown>")


def is_own_file(file: str) -> bool:
    """Whether it is part of the workbench, other than a program of the gallery."""
    return file.startswith(_PACKAGE) and not file.startswith(_GALLERY)


@lru_cache(maxsize=1024)
def is_library_file(file: str) -> bool:
    if file.startswith(_PACKAGE):
        return is_own_file(file)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return installed or file.startswith((_STANDARD_LIBRARY, "<frozen ")) or _is_pips(Path(file))


def _is_pips(file: Path) -> bool:
    """Whether its package has an installer's record beside it, as after `pip install --target`."""
    packages = (folder for folder in file.parents if (folder / "__init__.py").exists())
    return any(any(x.parent.glob(f"{glob.escape(x.name)}-*.dist-info")) for x in packages)


def is_library_module(name: str | None) -> bool:
    """A module with no file is built in, unless it is a notebook or was never imported."""
    if name is None or name == "__main__" or name not in sys.modules:
        return False
    file = getattr(sys.modules[name], "__file__", None)
    return file is None or is_library_file(file)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function inside it."""
    yield code
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield from codes_in(const)


@contextmanager
def _quietly() -> Iterator[None]:
    """Python gave its warnings about this source when it first compiled it.

    `catch_warnings` would silence other threads too, and for good if two overlapped.
    """
    filters: Any = warnings.filters
    own = [("ignore", None, SyntaxWarning, None, 0), ("ignore", None, Warning, _PARSED, 0)]
    filters[:0] = own
    try:
        yield
    finally:
        for each in own:
            with suppress(ValueError):
                filters.remove(each)


def compiled_like(code: CodeType, statements: list[ast.stmt]) -> CodeType:
    """The statements as a module, with the file name and future features of `code`."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with _quietly():
        module: CodeType = compile(
            ast.Module(statements, []), code.co_filename, "exec", flags, True
        )
    return module


def definition_of(code: CodeType) -> Definition | None:
    """A copy of the tree that `code` was compiled from, if that source is still to be had.

    The file may have been edited since, so the tree counts only if it compiles to the same code.
    """
    for is_cached in (True, False):
        if not is_cached:
            linecache.checkcache(code.co_filename)
        statements = _parsed("".join(linecache.getlines(code.co_filename)))
        for statement in statements:
            node = _found(statement, code)
            # A notebook compiles each statement of a cell alone, which can give other bytecode.
            if node and (_gives([statement], code) or _gives(statements, code)):
                return copy.deepcopy(node)
    return None


@lru_cache(maxsize=32)
def _parsed(text: str) -> list[ast.stmt]:
    try:
        with _quietly():
            return syntax.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _gives(statements: list[ast.stmt], code: CodeType) -> bool:
    try:
        module = compiled_like(code, statements)
    except SyntaxError:
        return False
    return any(each == code for each in codes_in(module))


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _found(statement: ast.stmt, code: CodeType) -> Definition | None:
    if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
        return None
    found = None
    for node in ast.walk(statement):
        if isinstance(node, Definition) and _first_line(node) == code.co_firstlineno:
            is_named = isinstance(node, ast.FunctionDef) and node.name == code.co_name
            if is_named or (isinstance(node, ast.Lambda) and _spans(node.body, code)):
                found = node
    return found


def _spans(body: ast.expr, code: CodeType) -> bool:
    """Several lambdas can share a line, and only their columns tell them apart."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = [
        ((line or 0, column or 0), (last or 0, stop or 0))
        for line, last, column, stop in code.co_positions()
        if stop
    ]
    inside = all(start <= first and last <= end for first, last in places)
    return code.co_name == "<lambda>" and bool(places) and inside
