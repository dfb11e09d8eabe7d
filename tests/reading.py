"""Reading a formula as a person would, and running the code that it was printed from."""

import ast
import math
import operator
import re
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sympy import Expr

from workbench import runtime as rt
from workbench.compiler.calculus.elevation import Lowering
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import inputs_of
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Type, Value
from workbench.compiler.ir.table import TABLE


class Code:
    """The numbers of values and terms. A parameter that is not `given` by name gets random ones."""

    def __init__(self, given, known=()):
        self.given, self.known, self.rng = given, dict(known), np.random.default_rng(len(known))

    def random(self, type):
        numbers = self.rng.uniform(0.2, 0.9, type.shape)
        return numbers > 0.5 if type.dtype == bool else np.asarray(numbers, type.dtype)

    def __call__(self, node, terms=None):
        if isinstance(node, Expr):
            b, (shape, dtype, _) = Builder(), terms.facts(node)
            node = Lowering(terms, b, {})(node, Type(shape, dtype or np.dtype(float)))
        if node.is_const:
            return np.asarray(node.const)
        if node not in self.known and node.op is None:
            key = node.name or node, node.type
            self.known[node] = self.given.setdefault(key, self.random(node.type))
        if node not in self.known:
            op, inputs = node.op, inputs_of([node.op])
            results = as_function([op], inputs, op.results)(*map(jnp.asarray, map(self, inputs)))
            self.known |= dict(zip(op.results, map(np.asarray, results), strict=True))
        return self.known[node]

    def tangent(self, value):
        if (value, "d") not in self.known:
            self.known[value, "d"] = self.random(value.type)
        return self.known[value, "d"]

    def iterations(self, loop, count=None):
        """For each iteration in turn, the code as it is in that iteration."""
        own = {*loop.body.params, *(x for op in loop.body.walk() for x in op.results)}
        state = [self(carry.init) for carry in loop.carries]
        rows = range((loop.length or 10**4) if count is None else count)
        for k in reversed(rows) if loop.reverse else rows:
            known = {x: self(x) for x in inputs_of([loop]) if x not in own}
            known |= zip(loop.body.params, state, strict=False)
            known |= {row: self(array)[k] for array, row in loop.reads}
            yield (iteration := Code(self.given, known))
            state = [iteration(carry.next) for carry in loop.carries]

    def slope(self, node, terms, source, fixed):
        """How much a term or value moves, when every element of `source` moves by 1."""
        if not isinstance(node, Expr):
            node = next(
                (x for x, own in terms.origins.items() if own is node), terms.variable(node)
            )
        leaves = {x: Value(Type(*terms.facts(x)[:2])) for x in (source, *fixed)}
        result = Lowering(terms, b := Builder(), leaves)(node, Type(*terms.facts(node)[:2]))
        inputs = list(dict.fromkeys([*leaves.values(), *inputs_of(b.ops, [result])]))
        at, *rest = (jnp.asarray(self(x, terms)) for x in (*leaves, *inputs[len(leaves) :]))
        run = as_function(b.ops, inputs, [result])
        slope = jax.jvp(lambda x: run(x, *rest)[0], [at], [jnp.ones_like(at)])[1]
        return np.asarray(slope) if result.type.is_float else None


_AS_PYTHON = {
    " xor ": " >> ",
    "^": "**",
    "ᵀ": ".T",
    " for ": " if for_each else ",
    "φL'": "φ_exit",
    "∂": "slope_in",
    "not(": "not_(",
}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.true_divide,
    ast.Pow: lambda a, b: np.power(a * 1.0, b),
    ast.RShift: np.bitwise_xor,
    ast.And: np.bitwise_and,
    ast.Or: np.bitwise_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


class Reader:
    """`names` has the numbers that each name stands for. Arrays broadcast as in NumPy.

    `in_iterations` yields those of the names of a loop's body, and `slopes` has how each name moves
    with the one that a ∂ is by.
    """

    def __init__(self, names, in_iterations, slopes, *, has_matrices):
        self.names, self.in_iterations, self.slopes = _WORDS | names, in_iterations, slopes
        self.has_matrices, self.is_first, self.unmoved = has_matrices, True, None
        self.shapes = {name: np.shape(x) for name, x in names.items()}

    def statement(self, text, loop=None):
        """The numbers on the right of a definition, or those at the end of a loop, in a list."""
        text = reduce(lambda text, pair: text.replace(*pair), _AS_PYTHON.items(), text)
        text = re.sub(r", with .*? fixed", "", text)
        text = re.sub(r"\[axis ([\d, ]+)\]", r"[axis(\1)]", text)
        text, _, definitions = text.partition(", where ")
        self.defined = dict(re.findall(r"(\w+) = (.*?)(?=, \w+ = |$)", definitions))
        if found := re.fullmatch(
            r"(?:while (\w+)|(.*?) times(, \w+ falling)?): (.*?) = (.*)", text
        ):
            test, count, falling, names, nexts = found.groups()
            count = None if test else int(self.read(count))
            return self._loop(names, _parsed(nexts), count, test, bool(falling))
        names, right = re.fullmatch(r"(?:([\w(), ]+) = )?(.*)", text).groups()
        if right.startswith("φ_exit("):
            test = re.search(r"\w+", names)[0] if loop.length is None else None
            return self._loop(names, _parsed(right).args[1], loop.length, test, loop.reverse)
        if names and names.startswith("("):
            # Each may use those before it.
            for name, item in zip(re.findall(r"\w+", names), _parsed(right).elts, strict=True):
                self.names[name] = _shaped(self.value(item), self.shapes[name])
            return [self.names[name] for name in re.findall(r"\w+", names)]
        return self._items(_parsed(right))

    def read(self, text):
        return self.value(_parsed(text))

    def _items(self, node):
        return [self.value(x) for x in (node.elts if isinstance(node, ast.Tuple) else [node])]

    def _loop(self, names, nexts, count, test, is_falling):
        """A variable is known by its name. With no iteration it is the first value of its φL."""
        stacked, rows = re.fullmatch(r"\w+\[(\w+)\]", names), []
        names = [] if stacked else re.findall(r"\w+", names)
        iterations = range(10**4 if count is None else count)
        for k, inside in zip(
            iterations[:: -1 if is_falling else 1], self.in_iterations(count), strict=False
        ):
            self.iteration = k
            self.names |= {name: x for name, x in inside.items() if name not in names}
            rows.append(self._items(nexts))
            self.names |= dict(zip(names, rows[-1], strict=False))
            self.is_first = False
            if test and not self.names[test]:
                break
        if stacked:
            return [np.array([row for (row,) in rows[:: -1 if is_falling else 1]])]
        return rows[-1] if rows else None

    def value(self, node):
        value = self.value
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name in self.defined and name not in self.slopes:
                return self.read(self.defined[name])
            case ast.Name(name):
                return self.iteration if self.names[name] is INDEX else self.names[name]
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.List([ast.IfExp(_, term, over)]):
                return np.array(self._terms(over, term))
            case ast.List(items):
                return np.array(
                    [value(x) if isinstance(x, ast.List) else np.squeeze(value(x)) for x in items]
                )
            case ast.UnaryOp(ast.USub(), x):
                return -value(x)
            case ast.BinOp(ast.BinOp(a, ast.Pow(), n), ast.MatMult(), x) if self.has_matrices:
                return self._times(np.linalg.matrix_power(value(a), int(value(n))), value(x))
            case ast.BinOp(a, ast.MatMult(), b):
                return self._times(value(a), value(b))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return _OPERATORS[type(op)](value(a), value(b))
            case ast.BoolOp(op, items):
                return reduce(_OPERATORS[type(op)], map(value, items))
            case ast.Attribute(x, "T"):
                return value(x).T
            case ast.Slice(start, stop, step):
                return slice(*(x and value(x) for x in (start, stop, step)))
            case ast.Subscript(array, index):
                return np.asarray(value(array))[value(index)]
            case ast.Call(ast.Subscript(ast.Name(head), below), args):
                return self._marked(head, below, *args)
            case ast.Call(ast.Name("φL"), [first, later]):
                return _shaped(value(first if self.is_first else later), self.shapes[later.id])
            case ast.Call(ast.Name("stop_gradient" | "gate"), [*taken, x]) if self.unmoved:
                moved, self.names = self.names, self.unmoved
                still, self.names = value(x), moved
                return np.where(value(*taken), value(x), still) if taken else still
            case ast.Call(ast.Name(kind), args, keywords):
                params = {
                    x.arg: x.value.id if x.arg == "dtype" else value(x.value) for x in keywords
                }
                return _call(kind.removesuffix("_"), list(map(value, args)), params)
        raise ValueError(f"nobody could read {ast.unparse(node)}")

    def _times(self, a, b):
        """A closed form has a matrix and a vector for each element of a batch."""
        is_batched = self.has_matrices and np.ndim(b) > 1
        return np.einsum("...ij,...j->...i", a, b) if is_batched else np.dot(a, b)

    def _terms(self, over, term):
        *first, index, limit = over.left, *over.comparators
        terms, outer = [], dict(self.names)
        for k in range(int(self.value(*first)) if first else 0, int(self.value(limit))):
            self.names[index.id] = k
            terms.append(self.value(term))
        self.names = outer
        return terms

    def _marked(self, head, below, *args):
        if head == "φ":
            return np.where(*map(self.value, (below, *args)))
        if head == "slope_in":
            self.unmoved, values = self.names, []
            for step in (1e-6, -1e-6):
                moved = {x: self.unmoved[x] + step * own for x, own in self.slopes.items()}
                self.names = self.unmoved | moved
                values.append(self.value(*args))
            return (values[0] - values[1]) / 2e-6
        if isinstance(below, ast.Compare):
            return (sum if head == "Σ" else math.prod)(self._terms(below, *args))
        axes = tuple(x.value for x in below.args) if isinstance(below, ast.Call) else None
        return np.sum(self.value(*args), axes)


#: What a name stands for if it counts a loop's iterations.
INDEX = object()


def _parsed(text):
    return ast.parse(text, mode="eval").body


def _shaped(x, shape):
    return np.reshape(x, shape) if np.size(x) == math.prod(shape) else np.broadcast_to(x, shape)


def _call(kind, args, params):
    if kind == "einsum":
        return np.einsum(*args)
    if kind == "concat":
        rank = max(params["axis"] + 1, *map(np.ndim, args))
        args = [np.reshape(x, (1,) * rank) if np.size(x) == 1 else x for x in args]
    if TABLE[kind].elementwise:
        args = np.broadcast_arrays(*args)
        if any(x.dtype == float for x in args) or not TABLE[kind].symbol:
            args = [x if x.dtype == bool or kind == "quotient" else x * 1.0 for x in args]
    args = list(map(jnp.asarray, args))
    names = [f"x{k}" for k in range(len(args))]
    lists = {key: ", ".join(names[k:]) for k, key in enumerate(("all", "after_1", "after_2"))}
    scope = {"jax": jax, "jnp": jnp, "lax": lax, "rt": rt, **dict(zip(names, args, strict=True))}
    return np.asarray(eval(TABLE[kind].code.format(*names, **lists, **params), scope))
