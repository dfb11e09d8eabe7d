"""A recipe with stand-ins for the user's data. It works on the recipe's text, from any release."""

import ast
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.compiler.frontend import syntax
from workbench.diagnostics.trace.redaction import Known

#: A sequence of integers is data, unless it is made of sizes and of no more axes than this.
_MOST_AXES = 4
#: Options of JAX's functions, beside those that name a function or a dtype.
_OPTIONS = frozenset(
    """ascending batch circular clip constant cubic default descending drop edge fill fro high
    highest ij left lower nearest none nuc reduced reflect right same symmetric upper valid wrap
    xy""".split()
)


def with_stand_ins(call: dict[str, Any], known: Known, source: str) -> dict[str, Any]:
    """`known` and `source` are those of the program that the recipe calls."""
    setup = [_parsed(text) or ast.Module([], []) for text in call["setup"]]
    parts = {name: _parsed(text) for name, text in call["parts"].items()}
    for_passes = call.get("for_passes", 0)
    typed = _strings_in([*setup, *filter(None, parts.values())])
    replacer = _Replacer(known, typed, source)

    def replaced(tree: ast.Module, visitor: ast.NodeTransformer = replacer) -> str:
        return ast.unparse(visitor.visit(tree))

    # The numbers and names that a rule is made of say what the rule is.
    rules = [replaced(tree, _Arrays()) for tree in setup[:for_passes]]
    return call | {
        "setup": [*rules, *map(replaced, setup[for_passes:])],
        "parts": {name: tree and replaced(tree) for name, tree in parts.items()},
    }


def _parsed(text: str | None) -> ast.Module | None:
    """What cannot be read cannot be rid of its data, and so leaves a gap."""
    try:
        return None if text is None else syntax.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _strings_in(trees: list[ast.Module]) -> set[str]:
    """Those that are typed in a function's body, and the keys of mappings."""
    found: list[Any] = []
    for node in (x for tree in trees for x in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            body = node.body if isinstance(node.body, list) else [node.body]
            found += [x for each in body for x in ast.walk(each)]
        found += node.keys if isinstance(node, ast.Dict) else []
    return {x.value for x in found if isinstance(x, ast.Constant) and isinstance(x.value, str)}


def _expression(text: str) -> ast.expr:
    (statement,) = syntax.parse(text).body
    assert isinstance(statement, ast.Expr)
    return statement.value


def _shape_of(node: ast.expr) -> tuple[int, ...]:
    if not isinstance(node, ast.List | ast.Tuple):
        return ()
    return (len(node.elts), *(_shape_of(node.elts[0]) if node.elts else ()))


def _number_in(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() | complex() as number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() | complex() as number)):
            return -number
    return None


class _Arrays(ast.NodeTransformer):
    """It replaces the arrays that a recipe holds. A function's body is source, and stays."""

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        return node

    visit_Lambda = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Attribute(ast.Name("np"), "array"), [data, ast.Constant(dtype)]):
                return _expression(f"stand_in({_shape_of(data)}, {dtype!r})")
            case ast.Call(ast.Name("stand_in")):
                return ast.Call(node.func, node.args[:2], [])
            case ast.Call(ast.Attribute(_, "reshape" | "split") as method):
                # Their arguments are a shape, and a key that is not the user's.
                method.value = self.visit(method.value)
                return node
        return self.other_call(node)

    def other_call(self, node: ast.Call) -> ast.AST:
        return self.generic_visit(node)


class _Replacer(_Arrays):
    """It also replaces scalars and text, except those that say which program it is."""

    def __init__(self, known: Known, typed: set[str], source: str) -> None:
        self._known, self._typed, self._source = known, typed, source
        self._is_default = False

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        """A recipe has the value of a default, which may have been typed or computed."""
        before, self._is_default = self._is_default, True
        self.generic_visit(node)
        self._is_default = before
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for each in node.body:
            if isinstance(each, ast.Assign | ast.AnnAssign):
                each.value = each.value and self.visit(each.value)
            elif isinstance(each, ast.FunctionDef | ast.ClassDef):
                self.visit(each)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        """Its keys are the names of its parts."""
        node.values = list(map(self.visit, node.values))
        return node

    def other_call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("float"), [ast.Constant(str())]):
                return node
            case ast.Call(ast.Attribute(ast.Call(_, [ast.Constant(str(name))]), "type"), [number]):
                if not isinstance(_number_in(number), int):
                    return _expression(f"stand_in((), {name!r})[()]")
                node.args = [self.visit(number)]
                return node
            case ast.Call(ast.Attribute(ast.Name("sympy"), "S")):
                return _expression("sympy.S(stand_in((), float).item())")
        return self.generic_visit(node)

    def visit_List(self, node: ast.List | ast.Tuple) -> ast.AST:
        numbers = list(map(_number_in, node.elts))
        if len(numbers) < 2 or not all(isinstance(x, int) for x in numbers):
            return self.generic_visit(node)
        others = [x for x in numbers if x < _MOST_AXES or x not in self._known.sizes]
        if len(others) > _MOST_AXES or any(abs(x) >= _MOST_AXES for x in others):
            node.elts = [
                _expression(f"stand_in((), {type(x).__name__}).item()") if x in others else own
                for x, own in zip(numbers, node.elts, strict=True)
            ]
        return node

    visit_Tuple = visit_List

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        number = _number_in(node)
        return self.generic_visit(node) if number is None else self._number(number, node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str | bytes):
            return node if self._is_option(node.value) else ast.Constant(node.value[:0])
        number = _number_in(node)
        return node if number is None else self._number(number, node)

    def _number(self, number: Any, node: ast.expr) -> ast.expr:
        known = self._known
        if isinstance(number, int):
            # A loop over `n` points may have one iteration more, or one fewer.
            is_size = not known.sizes.isdisjoint((number - 1, number, number + 1))
            is_kept = is_size or known.has(number) or known.is_small(number)
            return node if is_kept else _expression("stand_in((), int).item()")
        if self._is_default and abs(number) in known.typed:
            return node
        return _expression(f"stand_in((), {type(number).__name__}).item()")

    def _is_option(self, text: str | bytes) -> bool:
        if isinstance(text, bytes):
            return False
        is_typed = text in self._typed or any(f"{x}{text}{x}" in self._source for x in "'\"")
        names = (vars(module) for module in (jnp, jax.nn, np))
        return is_typed or text.lower() in _OPTIONS or any(text in own for own in names)
