"""Reading a formula off the code: off the IR's operations, or the terms lowered to them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr

from workbench.compiler.calculus.elevation import as_operation
from workbench.compiler.calculus.forms import Operation, Variable
from workbench.compiler.calculus.formula import Formula, Name, number, parsed
from workbench.compiler.calculus.terms import Terms
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Op, Shape, Type, Value
from workbench.compiler.ir.table import TABLE, definition, is_native

#: A value of the IR, or a term.
Node = Any

#: The operations in one line of a formula.
MOST_NODES = 18
#: A part with no more operations than this is as short as its name and definition would be.
_TINY = 3
_DEPTHS = (12, 8, 6, 5, 4, 3, 2, 1)
_LARGEST_LITERAL = 9
#: A zero operand, or the tangent of one that is not active. What it multiplies is left out.
_ZERO = number(0)
_VANISHES_WITH = {"mul": (0, 1), "times": (0, 1), "element": (0,), "sum_over": (3,)}


class Operands(NamedTuple):
    """What is shown of an operation beside its operands, and their types."""

    params: Mapping[str, Any]
    shapes: tuple[Shape, ...]
    result: Type


class FormulaReader:
    """It goes `depth` operations down, and stops sooner at the values that the user named.

    Those in `given` are shown as they are given, and those in `through` are not stopped at.
    """

    def __init__(self, terms: Terms | None = None, *, shows_stops: bool = False) -> None:
        self.terms, self.shows_stops = terms, shows_stops
        self.given: dict[Node, Formula] = {}
        self.through: set[Node] = set()
        #: What the names that it introduced stand for.
        self.definitions: list[Formula] = []
        self.nodes = 0

    def name(self, node: Node, wide: bool = True) -> Formula:
        """`node` by its name, or as the constant that it is."""
        if node in self.given:
            return self.given[node]
        if isinstance(node, Expr):
            if node.is_Number:
                return number(float(node))
            origin = node.value if isinstance(node, Variable) else self._origin(node)
            return Formula("name", data=Name(None, node)) if origin is None else self.name(origin)
        same, op = uniform(node), node.op
        if same is not None and (wide or node.size == 1):
            return _unshown(number(same.item()), (), node.type)
        if foldable(node) and node.size <= _LARGEST_LITERAL:
            return Formula("array", data=node.const)
        if same is not None:
            return _broadcast(number(same.item()), (), node.type)
        if op is not None and not is_users(node.name) and self._hides(op, wide):
            return _unshown(self.name(op.args[-1], wide), op.args[-1].shape, node.type)
        return Formula("name", data=Name(node.name, node))

    def fitted(self, node: Node) -> Formula:
        """What `node` is computed from, as deep as fits in a line."""
        given, definitions = self.given, self.definitions
        for depth in _DEPTHS:
            self.given, self.definitions, self.nodes = dict(given), list(definitions), 0
            formula = self.read(node, depth, top=True)
            if self.nodes <= MOST_NODES:
                break
        self.nodes = 0
        return formula

    def read(self, node: Node, depth: int, top: bool = False, wide: bool = True) -> Formula:
        """`wide` is whether the reader would broadcast it, as an elementwise operation does."""
        if depth == 0 and self.nodes <= MOST_NODES and self._size(node, _TINY + 1) <= _TINY:
            depth = _TINY
        if node in self.given or depth <= 0 or self.nodes > MOST_NODES:
            return self.name(node, wide)
        if isinstance(node, Expr):
            return self._term(node, depth, top)
        op = node.op
        is_named = is_users(node.name) and not top and node not in self.through
        if op is None or is_named or not (is_native(op) or self._is_stated(node)):
            return self.name(node, wide)
        if self._hides(op, wide):
            inner = op.args[-1]
            return _unshown(self.read(inner, depth, top, wide), inner.shape, node.type)
        if not is_native(op) and not top:
            return self._introduced(node, depth)
        self.nodes += 1
        if (meaning := definition(op).meaning) is not None:
            return self.stated(op, meaning, depth)
        is_wide = definition(op).elementwise
        args = [self.read(x, depth - 1, wide=is_wide) for x in op.args]
        return _applied(op.kind, args, op.params, [x.type for x in op.args], node.type)

    def _size(self, node: Node, most: int) -> int:
        """The operations in it, down to the user's names; or `most`, if there are more."""
        origin = self._origin(node) if isinstance(node, Expr) else node
        if node in self.given or (origin and is_users(origin.name)):
            return most * (node in self.through and node not in self.given)
        if isinstance(node, Expr):
            below, size = () if node.is_Atom else as_operation(node)[1], int(not node.is_Atom)
        elif node.op is None:
            return 0
        elif not is_native(node.op) or definition(node.op).meaning:
            return most
        else:
            below, size = node.op.args, int(not definition(node.op).is_transparent)
        for x in below:
            size += self._size(x, most - size) if size < most else 0
        return min(size, most)

    def introduced(self, expr: Expr) -> Formula:
        """A term by name from here on. One that has no name in the IR gets one, and is defined."""
        name = self.name(expr)
        while name.head == "unshown":
            name = name.args[0]
        origin = expr.value if isinstance(expr, Variable) else self._origin(expr)
        if name.head != "name" or name.data.of is not origin:
            name = Formula("name", data=Name(None, expr))
            self.definitions.append(Formula("is", (name, self.read(expr, 2, top=True))))
        self.given[expr] = name
        return name

    def _origin(self, expr: Expr) -> Value | None:
        return self.terms.origins.get(expr) if self.terms else None

    @staticmethod
    def _is_stated(value: Value) -> bool:
        return bool(value.op and definition(value.op).meaning and value is value.op.results[0])

    def _hides(self, op: Op, is_broadcast: bool) -> bool:
        if not is_native(op) or not TABLE[op.kind].is_transparent:
            return False
        return self._is_unshown(op.kind, op.args[-1].type, op.result.type, is_broadcast)

    def _is_unshown(self, kind: str, old: Type, new: Type, is_broadcast: bool) -> bool:
        """Whether a transparent operation leaves the formula true if it is left out."""
        if kind == "broadcast":
            return is_broadcast
        if kind == "reshape":
            added = new.shape[: max(len(new.shape) - len(old.shape), 0)]
            return new.size == 1 or (is_broadcast and new.shape == (*added, *old.shape))
        if kind == "convert":
            return new.is_float or not old.is_float
        return kind not in ("stop_gradient", "gate") or not self.shows_stops

    def _term(self, expr: Expr, depth: int, top: bool) -> Formula:
        origin, terms = self._origin(expr), self.terms
        is_named = origin is not None and is_users(origin.name) and expr not in self.through
        if expr.is_Atom or (is_named and not top):
            return self.name(expr)
        assert terms is not None
        kind, operands, params = as_operation(expr)
        own = [Type(*terms.facts(x)[:2]) for x in (*operands, expr)]
        if TABLE[kind].is_transparent and self._is_unshown(kind, own[-2], own[-1], True):
            return _unshown(self.read(operands[-1], depth, top), own[-2].shape, own[-1])
        self.nodes += 1
        args, types = [self.read(x, depth - 1) for x in operands], own[:-1]
        if isinstance(expr, Operation) and not TABLE[kind].elementwise:
            for k, full in enumerate(expr.signature.operands):
                if full.shape != types[k].shape:
                    args[k], types[k] = _broadcast(args[k], types[k].shape, full), full
        return _applied(kind, args, params, types, own[-1])

    def _introduced(self, value: Value, depth: int) -> Formula:
        """A closed form inside a formula is given a name, and defined after it."""
        name = Formula("name", data=Name(value.name if is_users(value.name) else "s", value))
        self.given[value], place = name, len(self.definitions)
        assert value.op is not None
        meaning = self.stated(value.op, definition(value.op).meaning or "", max(depth, 2))
        self.definitions.insert(place, Formula("is", (name, meaning)))
        return name

    def stated(self, op: Op, text: str, depth: int) -> Formula:
        """A formula of the table, at the operands of `op`."""
        formula, entry = parsed(text), definition(op)
        body, *definitions = formula.args if formula.head == "where" else [formula]
        operands = dict(zip(entry.operands, op.args, strict=True))
        lets = {each.args[0].data: each.args[1] for each in definitions}
        scope = {key: number(x) for key, x in op.params.items() if isinstance(x, int)}
        is_wide = not any(x.head in ("times", "element") for x in formula.walk())

        def meant(name: str) -> Formula:
            if name in operands:
                if uniform(x := operands[name]) == 0 and x.type.is_float:
                    return _ZERO
                found = self.read(x, depth - 1, wide=is_wide)
                return _in_full(found, x.type) if body.head == "list_over" else found
            if name in lets:
                return instance(lets[name], is_inline=True)
            x = operands[name.removeprefix("d_")]
            return Formula("name", data=Name(x.name, x, True)) if x.active else _ZERO

        def instance(part: Formula, is_inline: bool = False) -> Formula:
            head, args, data = part
            if head == "len":
                return number(operands[args[0].data].shape[0])
            if head.endswith("_over"):
                scope[args[0].data] = Formula("name", data=Name(args[0].data, (op, args[0].data)))
            if head != "name":
                return _simplified(Formula(head, tuple(instance(x, is_inline) for x in args), data))
            if data not in scope:
                found = meant(data)
                is_short = sum(x.head != "unshown" for x in found.walk()) == 1
                if is_inline or is_short or is_native(op):
                    return found
                scope[data] = Formula("name", data=Name(data, (op, data)))
                self.definitions.append(Formula("is", (scope[data], found)))
            return scope[data]

        return instance(body)


def _unshown(formula: Formula, shape: Shape, to: Type) -> Formula:
    return Formula("unshown", (formula,), Operands({}, (shape,), to))


def _shape_as_read(formula: Formula, shape: Shape) -> Shape:
    """It differs from the true `shape` where a reshape or a broadcast inside it is not shown."""
    head, args, own = formula
    if head == "number" or (head == "slice" and own.result.size == 1):
        return ()
    if isinstance(own, Operands) and (head == "unshown" or TABLE[head].elementwise):
        return np.broadcast_shapes(*map(_shape_as_read, args, own.shapes))
    return shape


def _in_full(formula: Formula, type: Type) -> Formula:
    shape = _shape_as_read(formula, type.shape)
    if math.prod(shape) != type.size:
        return _broadcast(formula, shape, type)
    own = Operands({"shape": type.shape}, (shape,), type)
    return formula if shape == type.shape else Formula("reshape", (formula,), own)


def _applied(
    kind: str, args: list[Formula], params: Mapping[str, Any], types: list[Type], result: Type
) -> Formula:
    """An operation that numbers its operands' axes is shown them all. A whole sum numbers none."""
    if not params.keys().isdisjoint(("axes", "dims", "starts")):
        full = list(map(_in_full, args, types))
        is_plain = (kind, result.size, full[0].head) == ("sum", 1, "reshape")
        args = args if is_plain else full
    return Formula(kind, tuple(args), Operands(params, tuple(x.shape for x in types), result))


def _broadcast(formula: Formula, shape: Shape, to: Type) -> Formula:
    return Formula("broadcast", (formula,), Operands({"shape": to.shape}, (shape,), to))


def _simplified(formula: Formula) -> Formula:
    """Without the terms that vanish, and with sums of whole numbers done."""
    head, args, _ = formula
    if any(args[k] is _ZERO for k in _VANISHES_WITH.get(head, ())):
        return _ZERO
    if head == "add" and any(x is _ZERO for x in args):
        return args[args[0] is _ZERO]
    bare = [x.args[0] if x.head == "unshown" else x for x in args]
    if head in ("sub", "max") and all(x.head == "number" and isinstance(x.data, int) for x in bare):
        return number(bare[0].data - bare[1].data if head == "sub" else max(x.data for x in bare))
    return formula
