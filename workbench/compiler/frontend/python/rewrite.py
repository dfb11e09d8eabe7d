"""Rewriting a function's `if`, `while` and `for` as calls that take their blocks as closures."""

import ast
from collections.abc import Iterable
from itertools import count
from typing import Any

from workbench.compiler.frontend import syntax
from workbench.compiler.frontend.python.expressions import (
    Expressions,
    deferred,
    helper,
    operator_name,
    parameters,
)
from workbench.compiler.frontend.python.jumps import PREFIX, SCOPES, Lowering, in_scope, leaves

_READS_ITS_FRAME = {"locals", "vars", "dir", "eval", "exec"}


def can_rewrite(function: ast.FunctionDef) -> bool:
    """Its blocks get frames of their own, which a generator or a call of `locals` would notice."""
    for node in in_scope(function.body):
        reads_frame = (
            isinstance(node, ast.Call) and getattr(node.func, "id", "") in _READS_ITS_FRAME
        )
        if reads_frame or isinstance(node, ast.Yield | ast.YieldFrom):
            return False
        if leaves(getattr(node, "finalbody", ())):
            return False
    return True


def define(name: str, args: ast.arguments, body: list[ast.stmt], at: ast.AST) -> ast.FunctionDef:
    node: Any = syntax.parse(f"def {name}(): pass").body[0]
    node.args, node.body = args, body or [ast.Pass()]
    definition: ast.FunctionDef = ast.copy_location(node, at)
    return definition


def _bound(block: list[ast.stmt]) -> set[str]:
    """The variables that `block` assigns or deletes."""
    nodes = list(in_scope(block))
    private = {
        target
        for node in nodes
        if isinstance(node, ast.comprehension)
        for target in ast.walk(node.target)
    }
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(None if node in private else node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(getattr(node, "name", None))
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
    return {name for name in names if name}


def _declared(block: list[ast.stmt], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in in_scope(block) if isinstance(node, kind) for name in node.names}


def _declarations(outer: set[str], module: set[str]) -> list[ast.stmt]:
    pairs = (ast.Nonlocal, outer), (ast.Global, module)
    return [kind(sorted(names)) for kind, names in pairs if names]


def rewrite(function: ast.FunctionDef) -> ast.FunctionDef:
    """Changes `function` in place."""
    own, lowering = _bound(function.body), Lowering()
    outer, module = (_declared(function.body, kind) for kind in (ast.Nonlocal, ast.Global))
    documentation = function.body[:1] if ast.get_docstring(function) is not None else []
    body = lowering.function(function.body)
    own = (own | _bound(body)) - outer - module
    statements = _Statements(lowering.stops, module)
    positional = [*function.args.posonlyargs, *function.args.args]
    statements.receiver = positional[0].arg if positional else None
    # Never run, this makes the variables local, so that the blocks can share them.
    local = syntax.parse(f"if False: {' = '.join(sorted(own))} = None").body if own else []
    for node in ast.walk(ast.Module(local, [])):
        ast.copy_location(node, function)
    function.body = [*documentation, *_declarations(outer, module), *local, *statements.block(body)]
    return function


def with_checked_reads(function: ast.FunctionDef, free: Iterable[str]) -> ast.FunctionDef:
    """A rewritten function, in which each variable that a block may set is checked when read."""
    shared = (node.names for node in ast.walk(function) if isinstance(node, ast.Nonlocal))
    names = {x for own in (free, *shared) for x in own if not x.startswith((PREFIX, "__class__"))}

    class Reads(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            is_read = node.id in names and isinstance(node.ctx, ast.Load)
            return helper("if_set", node, ast.Constant(node.id), at=node) if is_read else node

        def visit_MatchValue(self, node: ast.AST) -> ast.AST:
            """A pattern may hold no call."""
            return node

        visit_MatchClass = visit_MatchMapping = visit_MatchValue

    function.body = Reads().visit(ast.Module(function.body, [])).body
    return function


class _Statements(Expressions):
    def __init__(self, stops: dict[ast.stmt, str], module: set[str]) -> None:
        self._stops, self._module, self._numbers = stops, module, count()

    def block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return self.rewritten(ast.Module(block, [])).body

    def _closure(self, block: list[ast.stmt], at: ast.AST, *params: str) -> ast.FunctionDef:
        shared = _declarations(_bound(block) - self._module, self._module)
        name = f"{PREFIX}block{next(self._numbers)}"
        return define(name, parameters(*params), [*shared, *self.block(block)], at)

    def _call(
        self, name: str, first: ast.expr | None, blocks: list[ast.FunctionDef], node: ast.stmt
    ) -> list[ast.stmt]:
        """The call stands at the head of the statement, and so has its first line."""
        head = node.iter if isinstance(node, ast.For) else getattr(node, "test", node)
        args = [*([first] if first else []), *(ast.Name(b.name, ast.Load()) for b in blocks)]
        if node in self._stops:
            args.append(deferred(ast.copy_location(ast.Name(self._stops[node], ast.Load()), head)))
        return [*blocks, ast.copy_location(ast.Expr(helper(name, *args, at=head)), head)]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        arms = [self._closure(arm, node) for arm in (node.body, node.orelse)]
        return self._call("branch", self.test(node.test), arms, node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        shared = _declarations(_bound([ast.Expr(node.test)]) - self._module, self._module)
        test = self._closure([], node)
        test.body = [*shared, ast.copy_location(ast.Return(self.test(node.test)), node.test)]
        return self._call("while_loop", None, [test, self._closure(node.body, node)], node)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        item = f"{PREFIX}item"
        unpack = ast.copy_location(
            ast.Assign([node.target], ast.Name(item, ast.Load())), node.target
        )
        body = self._closure([unpack, *node.body], node, item)
        return self._call("for_loop", self.iterable(node.iter), [body], node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self._updated_part(node)
        old = ast.copy_location(ast.Name(node.target.id, ast.Load()), node.target)
        new = helper("in_place", operator_name(node.op), old, self.rewritten(node.value), at=node)
        return ast.copy_location(ast.Assign([node.target], new), node)

    def _updated_part(self, node: ast.AugAssign) -> ast.AST:
        """The holder and the key of `a.b += c` or `a[b] += c` are each evaluated once."""
        part: Any = self.rewritten(node.target)

        def once(field: str) -> ast.expr:
            name = f"{PREFIX}{field}{next(self._numbers)}"
            value = getattr(part, field)
            if field == "slice":
                value = ast.Subscript(helper("key", at=node), value, ast.Load())
            steps.append(ast.Assign([ast.Name(name, ast.Store())], value))
            return ast.Name(name, ast.Load())

        steps: list[ast.stmt] = []
        holder, key = once("value"), part.attr if isinstance(part, ast.Attribute) else once("slice")
        old, target = (type(part)(holder, key, ctx) for ctx in (ast.Load(), ast.Store()))
        new = helper("in_place", operator_name(node.op), old, self.rewritten(node.value), at=node)
        steps.append(ast.Assign([target], new))
        return ast.copy_location(ast.If(ast.Constant(True), steps, []), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A variable that a block shares may not be annotated there."""
        plain = ast.Pass() if node.value is None else ast.Assign([node.target], node.value)
        return self.generic_visit(ast.copy_location(plain, node))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Try(self, node: ast.Try) -> list[ast.AST]:
        kinds = " ".join(ast.unparse(each.type) for each in node.handlers if each.type)
        check = ast.copy_location(ast.Expr(helper("trying", ast.Constant(kinds), at=node)), node)
        return [*([check] if node.handlers else []), self.generic_visit(node)]

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        handler = ast.ExceptHandler(None, None, [ast.Expr(helper("caught", at=node)), ast.Raise()])
        node.body = [ast.copy_location(ast.Try(node.body or [ast.Pass()], [handler], [], []), node)]
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        node.body = [ast.Expr(helper("caught", at=node)), *self.block(node.body)]
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return rewrite(node) if can_rewrite(node) else node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.body = self.block(node.body)
        return node
