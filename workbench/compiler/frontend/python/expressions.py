"""Rewriting the expressions whose meaning Python fixes, so that traced values can take part."""

import ast
from typing import Any, TypeVar

from workbench.compiler.frontend.python.jumps import PREFIX, in_scope

Node = TypeVar("Node", bound=ast.AST)

_VIEWS = ("enumerate", "zip", "reversed", "count")


def helper(name: str, *args: ast.expr, at: ast.AST) -> ast.expr:
    """A call of the helper `name`, which tracebacks show at the user's own line and columns."""
    return ast.copy_location(ast.Call(ast.Name(PREFIX + name, ast.Load()), list(args), []), at)


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def deferred(body: ast.expr, *names: str) -> ast.expr:
    return ast.copy_location(ast.Lambda(parameters(*names), body), body)


def operator_name(op: ast.AST) -> ast.expr:
    return ast.Constant(type(op).__name__)


def _binds(*nodes: ast.AST) -> bool:
    """An assignment expression would bind another variable if it were moved into a lambda."""
    return any(isinstance(node, ast.NamedExpr) for node in in_scope(nodes))


class Expressions(ast.NodeTransformer):
    #: The first parameter of the function at hand, for `super()`.
    receiver: str | None = None

    def rewritten(self, node: Node) -> Node:
        new: Node = self.visit(node)
        return new

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp) and not _binds(*node.values[1:]):
            return self._logical(node, [self.test(value) for value in node.values])
        return helper("truth", self.rewritten(node), at=node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """What a loop goes over. A `zip` or `enumerate` of arrays is kept in a form with rows."""
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _VIEWS:
            args = [self.iterable(arg) for arg in node.args]
            keywords = [self.rewritten(keyword) for keyword in node.keywords]
            return ast.copy_location(
                ast.Call(helper("view", node.func, at=node), args, keywords), node
            )
        return self.rewritten(node)

    def _logical(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name, result = "both" if isinstance(node.op, ast.And) else "either", values[-1]
        for value in reversed(values[:-1]):
            result = helper(name, value, deferred(result), at=node)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if _binds(*node.values[1:]):
            return self.generic_visit(node)
        return self._logical(node, [self.rewritten(value) for value in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _binds(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (deferred(self.rewritten(arm)) for arm in (node.body, node.orelse))
        return helper("choose", self.test(node.test), *arms, at=node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.operand, ast.Constant):
            return node
        is_not = isinstance(node.op, ast.Not)
        operand = self.test(node.operand) if is_not else self.rewritten(node.operand)
        return helper("unary", operator_name(node.op), operand, at=node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        sides = self.rewritten(node.left), self.rewritten(node.right)
        return helper("binary", operator_name(node.op), *sides, at=node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if _binds(*node.comparators[1:]):
            return self.generic_visit(node)
        first, second, *rest = (self.rewritten(x) for x in (node.left, *node.comparators))
        names = ast.Tuple([operator_name(op) for op in node.ops], ast.Load())
        return helper("compare", names, first, second, *map(deferred, rest), at=node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        name = "indexed" if isinstance(node.ctx, ast.Load) else "target"
        node.value = helper(name, node.value, at=node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = helper("target", node.value, at=node)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = helper("formatted", node.value, at=node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name == "super" and not node.args and self.receiver:
            node.args = [ast.Name(each, ast.Load()) for each in ("__class__", self.receiver)]
            return node
        if name == "sum" and (lazy := self._sum(node)):
            return lazy
        self.generic_visit(node)
        node.func = helper("callee", node.func, at=node)
        return node

    def _sum(self, node: ast.Call) -> ast.expr | None:
        """`sum` of a comprehension is a loop, and its filters are branches."""
        terms = node.args[0] if len(node.args) == 1 and not node.keywords else None
        if not isinstance(terms, ast.GeneratorExp | ast.ListComp) or _binds(terms):
            return None
        if len(terms.generators) != 1 or terms.generators[0].is_async:
            return None
        (clause,), item = terms.generators, f"{PREFIX}item"

        def of_item(body: ast.expr) -> ast.expr:
            once = ast.Tuple([ast.Name(item, ast.Load())], ast.Load())
            unpacking = ast.ListComp(body, [ast.comprehension(clause.target, once, [], 0)])
            only = ast.Subscript(unpacking, ast.Constant(0), ast.Load())
            return deferred(ast.copy_location(only, terms), item)

        kept: Any = ast.BoolOp(ast.And(), [ast.Constant(True), *clause.ifs, ast.Constant(True)])
        test = self.test(ast.fix_missing_locations(ast.copy_location(kept, terms)))
        parts = self.iterable(clause.iter), of_item(test), of_item(self.rewritten(terms.elt))
        return helper("summed", node.func, *parts, at=node)
