"""Replacing `break`, `continue` and `return` by flags, so that each block runs to its end."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: Every name that conversion adds starts with this.
PREFIX = "_phi_"
RESULT = f"{PREFIX}result"
_RETURNED = f"{PREFIX}returned"

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Break, ast.Continue, ast.Return)
AnyLoop = ast.For | ast.While


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, without entering a function or class."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, SCOPES):
            stack += ast.iter_child_nodes(node)


def leaves(block: Sequence[ast.AST], jumps: tuple[type, ...] = _JUMPS) -> bool:
    """Whether one of these jumps in `block` can go outside it."""
    for node in block:
        if isinstance(node, AnyLoop):
            returns = tuple(jump for jump in jumps if jump is ast.Return)
            if leaves(node.body, returns) or leaves(node.orelse, jumps):
                return True
        elif isinstance(node, jumps) or (
            not isinstance(node, (*SCOPES, ast.expr))
            and leaves(list(ast.iter_child_nodes(node)), jumps)
        ):
            return True
    return False


def _always_leaves(block: Sequence[ast.stmt]) -> bool:
    def does(node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return _always_leaves(node.body) and _always_leaves(node.orelse)
        if isinstance(node, AnyLoop) and not leaves(node.body, (ast.Break,)):
            test = getattr(node, "test", None)
            endless = isinstance(test, ast.Constant) and bool(test.value)
            return endless or _always_leaves(node.orelse)
        return isinstance(node, _JUMPS)

    return any(map(does, block))


class _Flags(NamedTuple):
    """Whether the rest of a loop's iteration is skipped, and whether the loop ends after it."""

    skip: str
    stop: str


def _assign(names: Sequence[str], value: ast.expr, at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store()) for name in names], value), at)


def _unless(flag: str, block: list[ast.stmt], at: ast.stmt) -> list[ast.stmt]:
    test = ast.copy_location(ast.Name(flag, ast.Load()), at)
    return [ast.copy_location(ast.If(test, [], block), at)] if block else []


class Lowering:
    """Rewrites the body of one function. `stops` gets the flag that ends each loop with one."""

    def __init__(self) -> None:
        self.stops: dict[ast.stmt, str] = {}
        self._loops: list[_Flags] = []
        self._count = 0
        self._lowers_returns = False

    def function(self, body: list[ast.stmt]) -> list[ast.stmt]:
        compound = [node for node in in_scope(body) if isinstance(node, ast.If | AnyLoop)]
        self._lowers_returns = leaves(compound, (ast.Return,))
        if not self._lowers_returns:
            return self._block(body)
        first, last = body[0], body[-1]
        return [
            _assign([_RETURNED], ast.Constant(False), first),
            *self._block([*body, ast.copy_location(ast.Return(None), last)]),
            ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), last),
        ]

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        jumps = _JUMPS if self._lowers_returns else (ast.Break, ast.Continue)
        done: list[ast.stmt] = []
        for k, node in enumerate(block):
            if not leaves([node], jumps):
                done += self._statement(node)
                continue
            rest = [] if _always_leaves([node]) else block[k + 1 :]
            # What follows an `if` that leaves by one arm is part of its other arm.
            if isinstance(node, ast.If) and _always_leaves(node.body):
                node.orelse, rest = [*node.orelse, *rest], []
            elif isinstance(node, ast.If) and _always_leaves(node.orelse):
                node.body, rest = [*node.body, *rest], []
            return [*done, *self._statement(node), *self._guarded(rest, node)]
        return done

    def _guarded(self, block: list[ast.stmt], at: ast.stmt) -> list[ast.stmt]:
        return _unless(self._loops[-1].skip if self._loops else _RETURNED, self._block(block), at)

    def _returning(self) -> list[str]:
        return [_RETURNED, *(flag for flags in self._loops for flag in flags)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        true = ast.Constant(True)
        match node:
            case ast.Return(value) if self._lowers_returns:
                result = _assign([RESULT], value or ast.Constant(None), node)
                return [result, _assign(self._returning(), true, node)]
            case ast.Break():
                return [_assign(self._loops[-1], true, node)]
            case ast.Continue():
                return [_assign([self._loops[-1].skip], true, node)]
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.If():
                node.body, node.orelse = self._block(node.body), self._block(node.orelse)
            case ast.With():
                node.body = self._block(node.body)
            case ast.Match():
                for case in node.cases:
                    case.body = self._block(case.body)
            case ast.Try() | ast.TryStar():
                is_guarded = leaves(node.body) and (self._loops or self._lowers_returns)
                for holder in (node, *node.handlers):
                    holder.body = self._block(holder.body)
                orelse = node.orelse
                node.orelse = self._guarded(orelse, node) if is_guarded else self._block(orelse)
                node.finalbody = self._block(node.finalbody)
        return [node]

    def _loop(self, node: AnyLoop) -> list[ast.stmt]:
        self._count += 1
        flags = _Flags(f"{PREFIX}skip{self._count}", f"{PREFIX}stop{self._count}")
        jumps, ends = leaves(node.body), leaves(node.body, (ast.Break, ast.Return))
        self._loops.append(flags)
        # An iteration starts only if none of these is set. Saying so spares the loop from carrying
        # them.
        cleared = self._returning() if leaves(node.body, (ast.Return,)) else flags
        clearing = [_assign(cleared, ast.Constant(False), node)] if jumps else []
        node.body = [*clearing, *self._block(node.body)]
        self._loops.pop()
        orelse, node.orelse = self._block(node.orelse), []
        if not ends:
            return [node, *orelse]
        self.stops[node] = flags.stop
        return [
            _assign([flags.stop], ast.Constant(False), node),
            node,
            *_unless(flags.stop, orelse, node),
        ]
