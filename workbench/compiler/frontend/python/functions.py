"""The converted twin of a user's function, and the choice of what each call in it runs."""

import ast
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from workbench.compiler.frontend import syntax
from workbench.compiler.frontend.python import (
    branches,
    checks,
    faults,
    loops,
    operators,
    rows,
    standins,
)
from workbench.compiler.frontend.python.adapters import Adapter
from workbench.compiler.frontend.python.effects import (
    check_call,
    check_repeatable,
    home_of,
    may_be_unrepeatable,
)
from workbench.compiler.frontend.python.expressions import parameters
from workbench.compiler.frontend.python.holders import Variable
from workbench.compiler.frontend.python.integers import is_traced
from workbench.compiler.frontend.python.jumps import PREFIX
from workbench.compiler.frontend.python.rewrite import (
    can_rewrite,
    define,
    rewrite,
    with_checked_reads,
)
from workbench.compiler.frontend.python.session import current, is_converted
from workbench.compiler.frontend.python.source import codes_in, compiled_like, definition_of

_NAME = f"{PREFIX}function"
_CACHE = type(lru_cache(len))
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@lru_cache(maxsize=1024)
def _converted_code(code: CodeType, file: str) -> CodeType | None:
    """`file` is part of the key, since equal code objects may come from different files."""
    node = None if code.co_flags & _SUSPENDS else definition_of(code)
    if node is None:
        return None
    if isinstance(node, ast.Lambda):
        node = define(_NAME, node.args, [ast.copy_location(ast.Return(node.body), node.body)], node)
    if not can_rewrite(node):
        return None
    inner: ast.stmt = define(
        _NAME, node.args, with_checked_reads(rewrite(node), code.co_freevars).body, node
    )
    body, free = [inner], [name for name in code.co_freevars if name != "__class__"]
    if owner := _class_of(code):
        # It is compiled in a class of the same name, for `super` and for private names.
        holder: Any = syntax.parse(f"class {owner}: pass").body[0]
        holder.body = body
        body = [*([] if owner in free else [ast.Global([owner])]), holder]
    factory = define("factory", parameters(*free, *_HELPERS), body, node)
    module = compiled_like(code, [ast.fix_missing_locations(factory)])
    (found,) = (each for each in codes_in(module) if each.co_name == _NAME)
    return found.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _class_of(code: CodeType) -> str | None:
    path = code.co_qualname.split(".")
    pairs = pairwise(path)
    classes = [name for name, inner in pairs if name.isidentifier() and inner != "<locals>"]
    return classes[-1] if classes else None


def _converted_function(function: FunctionType) -> FunctionType | None:
    session, original = current(), function.__code__
    if is_converted(original):
        return function
    if function not in session.converted:
        code = _converted_code(original, original.co_filename) if session.owns(function) else None
        if code is None:
            return None
        cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | _HELPERS
        closure = tuple(cells[name] for name in code.co_freevars)
        twin = FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, closure
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        session.converted[function] = twin
    return session.converted[function]


def converted(function: Any, *, objects_too: bool = True) -> Callable[..., Any] | None:
    """None for what is not the user's, or has no source."""
    if isinstance(function, FunctionType):
        return _converted_function(function)
    if isinstance(function, MethodType):
        inner = converted(function.__func__)
        return inner and MethodType(inner, function.__self__)
    if isinstance(function, Adapter):
        return function.around(converted(function.func) or function.func)
    if type(function) is partial:
        inner = converted(function.func)
        return inner and partial(inner, *function.args, **function.keywords)
    call = inspect.getattr_static(type(function), "__call__", None) if objects_too else None
    return converted(MethodType(call, function)) if isinstance(call, FunctionType) else None


def callee(function: Any) -> Any:
    """What converted code calls in place of `function`."""
    if type(function) in (BuiltinFunctionType, type) and function in standins.STANDINS:
        return standins.STANDINS[function]
    if current().levels and _caches_tracers(function):
        function = function.__wrapped__
    if (own := converted(function)) is not None:
        return own
    if current().levels:
        check_call(function.func if type(function) is partial else function)
    if may_be_unrepeatable(function):
        return partial(_if_repeatable, function)
    takes_functions = home_of(function).partition(".")[0] in ("jax", "_functools")
    return partial(_with_functions, function) if takes_functions or function is map else function


def _if_repeatable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_repeatable(function, *args, **kwargs)
    return function(*args, **kwargs)


def _caches_tracers(function: Any) -> bool:
    """Whether it is an `lru_cache` over traced values, which would keep those of a traced block."""
    cells = getattr(function.__wrapped__, "__closure__", None) if type(function) is _CACHE else None
    return any(is_traced(x) for cell in cells or () for x in Variable(cell).before.values())


def _with_functions(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A user's function that is handed to `jax.vmap` or `lax.scan` is converted too."""

    def twin(arg: Any) -> Any:
        return (callable(arg) and converted(arg, objects_too=False)) or arg

    return function(*map(twin, args), **{key: twin(arg) for key, arg in kwargs.items()})


_HELPERS = {
    PREFIX + name: CellType(helper)
    for name, helper in {
        "binary": operators.binary,
        "both": branches.both,
        "branch": branches.branch,
        "callee": callee,
        "caught": faults.caught,
        "choose": branches.choose,
        "compare": operators.compare,
        "either": branches.either,
        "for_loop": loops.for_loop,
        "formatted": operators.formatted,
        "if_set": checks.if_set,
        "in_place": operators.in_place,
        "indexed": standins.indexed,
        "key": lambda: np.s_,
        "summed": standins.summed,
        "target": standins.target,
        "trying": faults.trying,
        "truth": branches.truth,
        "unary": operators.unary,
        "view": lambda function: rows.view(function) or callee(function),
        "while_loop": loops.while_loop,
    }.items()
}
