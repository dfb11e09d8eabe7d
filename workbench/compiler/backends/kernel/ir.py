"""The kernel IR, and a builder that does CSE and loop-invariant code motion as it goes.

A node is a scalar or a vector of `lanes` elements. Arithmetic has the machine's meaning, so
dividing an integer by zero or shifting it too far is undefined; `arithmetic` adds JAX's guarantees.

Memory is in SSA form too. Once a buffer is written, it is read through a `seal` of its pointer.
Such a load is a pure function of its address, and is shared and hoisted like arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from workbench.compiler.ir.nodes import BOOL, Source

DType: TypeAlias = np.dtype[Any]
OFFSET = np.dtype(np.int64)
POINTER = np.dtype(object)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Node:
    """An instruction and its result. `attribute` holds whatever is static about it."""

    __slots__ = (
        "args",
        "attribute",
        "block",
        "bounds",
        "builder",
        "dtype",
        "lanes",
        "op",
        "source",
    )

    def __init__(
        self,
        builder: KernelBuilder,
        block: Block,
        op: str,
        args: Sequence[Node],
        dtype: DType,
        lanes: int,
        attribute: Any = None,
    ) -> None:
        self.builder, self.block, self.op, self.args = builder, block, op, args
        self.dtype, self.lanes, self.attribute = dtype, lanes, attribute
        #: For an index, the least and the greatest value that it can have.
        self.bounds = (0, 0)
        self.source = builder.source

    @property
    def number(self) -> Any:
        """The number that is in every lane of a constant, or else None."""
        return self.attribute[0] if self.op == "constant" and len(self.attribute) == 1 else None

    def __add__(self, other: Operand) -> Node:
        return self.builder.op("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return self.builder.op("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return self.builder.op("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return self.builder.op("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return self.builder.op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.builder.op("div", other, self)

    def __neg__(self) -> Node:
        return self.builder.op("neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Node:
        return self.builder.op("abs", self)

    def __and__(self, other: Operand) -> Node:
        return self.builder.op("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return self.builder.op("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return self.builder.op("xor", self, other)

    def __invert__(self) -> Node:
        return self ^ self.builder.constant(~np.zeros((), self.dtype), self.dtype)

    def __lshift__(self, other: Operand) -> Node:
        return self.builder.op("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Node:
        return self.builder.op("shift_right", self, other)

    def __lt__(self, other: Operand) -> Node:
        return self.builder.op("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return self.builder.op("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return self.builder.op("gt", self, other)

    def __ge__(self, other: Operand) -> Node:
        return self.builder.op("ge", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> Node:
        return self.builder.op("eq", self, other)

    def differs(self, other: Operand) -> Node:
        """As `!=`, it is true of NaN."""
        return self.builder.op("ne", self, other)

    def fma(self, factor: Operand, term: Operand) -> Node:
        """self * factor + term, rounded once."""
        return self.builder.op("fma", self, factor, term)

    def select(self, if_true: Operand, if_false: Operand) -> Node:
        return self.builder.select(self, if_true, if_false)

    def cast(self, dtype: Any) -> Node:
        """The same number in another dtype, in whose range it must be."""
        return self._as("cast", np.dtype(dtype))

    def bits(self, dtype: Any) -> Node:
        return self._as("bitcast", np.dtype(dtype))

    def _as(self, op: str, dtype: DType) -> Node:
        return self if dtype == self.dtype else self.builder.pure(op, [self], dtype, self.lanes)


Operand: TypeAlias = Node | float
#: One lane of a node.
Lane: TypeAlias = tuple[Node, int]


@dataclass(eq=False)
class Block:
    depth: int
    #: Nothing is hoisted out of it: it may not run, or it runs on another thread.
    is_barrier: bool = False
    #: The counter of a loop, and the phi nodes of its variables.
    params: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    known: dict[Any, Node] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each statement before what is inside it."""
        yield from self.params
        for node in self.nodes:
            yield node
            for inner in blocks_of(node):
                yield from inner.walk()


def blocks_of(node: Node) -> Sequence[Block]:
    return node.attribute if node.op in ("loop", "branch", "parallel") else ()


class KernelBuilder:
    def __init__(self) -> None:
        self.root = Block(0)
        #: The user's line that the next nodes are for.
        self.source: Source | None = None
        self._stack = [self.root]
        self._constants: dict[Any, Node] = {}
        #: The depth of the parallel loop's body that is being built, if there is one.
        self._parallel_depth: int | None = None

    @property
    def depth(self) -> int:
        return len(self._stack) - 1

    @property
    def is_parallel(self) -> bool:
        return self._parallel_depth is not None and self._parallel_depth <= self.depth

    def is_visible(self, node: Node) -> bool:
        return node.block.depth <= self.depth and self._stack[node.block.depth] is node.block

    def constant(self, data: Any, dtype: DType, lanes: int = 1) -> Node:
        """From one number, or from one for each lane."""
        with np.errstate(over="ignore"):
            array = np.array(data, dtype, ndmin=1)
        if len(array) > 1 and array.tobytes() == array[:1].tobytes() * len(array):
            array, lanes = array[:1], len(array)
        key = dtype, lanes, array.tobytes()
        if key not in self._constants:
            count = max(lanes, len(array))
            self._constants[key] = Node(self, self.root, "constant", (), dtype, count, array)
        return self._constants[key]

    def pure(
        self, op: str, args: Sequence[Node], dtype: DType, lanes: int, attribute: Any = None
    ) -> Node:
        """An instruction with no effect. It goes in the outermost loop that has its operands."""
        key, home = (op, dtype, lanes, attribute, *args), self.depth
        least = max((arg.block.depth for arg in args), default=0)
        for block in self._stack[least:]:
            if known := block.known.get(key):
                return known
        while home > least and not self._stack[home].is_barrier:
            home -= 1
        block = self._stack[home]
        node = block.known[key] = Node(self, block, op, args, dtype, lanes, attribute)
        block.nodes.append(node)
        return node

    def pinned(
        self,
        op: str,
        args: Sequence[Node],
        dtype: DType = BOOL,
        lanes: int = 1,
        attribute: Any = None,
    ) -> Node:
        """An instruction that stays where it is put."""
        node = Node(self, self._stack[-1], op, args, dtype, lanes, attribute)
        node.block.nodes.append(node)
        return node

    def alike(self, operands: Sequence[Operand], lanes: int = 1) -> list[Node]:
        """With the same number of lanes. A Python number takes the dtype of the others."""
        nodes = [x for x in operands if isinstance(x, Node)]
        lanes = max(lanes, *(x.lanes for x in nodes))
        return [
            self.splat(x, lanes) if isinstance(x, Node) else self.constant(x, nodes[0].dtype, lanes)
            for x in operands
        ]

    def op(self, op: str, *operands: Operand, attribute: Any = None) -> Node:
        """Arithmetic on each lane."""
        args = self.alike(operands)
        if op == "add" and (args[0].number == 0 or args[1].number == 0):
            return args[1] if args[0].number == 0 else args[0]
        if op == "mul" and (args[0].number == 1 or args[1].number == 1):
            return args[1] if args[0].number == 1 else args[0]
        dtype = BOOL if op in COMPARISONS else args[0].dtype
        return self.pure(op, args, dtype, args[0].lanes, attribute)

    def select(self, flag: Node, if_true: Operand, if_false: Operand) -> Node:
        cases = self.alike([if_true, if_false], flag.lanes)
        if flag.number is not None or cases[0] is cases[1]:
            return cases[0 if flag.number else 1]
        flag = self.splat(flag, cases[0].lanes)
        return self.pure("select", [flag, *cases], cases[0].dtype, flag.lanes)

    def splat(self, x: Node, lanes: int) -> Node:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"a vector of {x.lanes} lanes is used as one of {lanes}"
        if x.op == "constant":
            return self.constant(x.attribute, x.dtype, lanes)
        return self.pure("splat", [x], x.dtype, lanes)

    def assemble(self, lanes: Sequence[Lane]) -> Node:
        """A vector of these lanes of other nodes, or a scalar if they are all the same."""
        lanes = [_origin(*lane) for lane in lanes]
        sources = list(dict.fromkeys(node for node, _ in lanes))
        first, count = sources[0], len(lanes)
        is_uniform = len(set(lanes)) == 1
        if all(node.op == "constant" for node in sources):
            data = [node.attribute[k % len(node.attribute)] for node, k in lanes]
            return self.constant(data[:1] if is_uniform else data, first.dtype)
        if is_uniform:
            is_scalar = first.lanes == 1
            return first if is_scalar else self.pure("lane", [first], first.dtype, 1, lanes[0][1])
        if first.lanes == count and lanes == [(first, k) for k in range(count)]:
            return first
        picks = tuple((sources.index(node), k) for node, k in lanes)
        return self.pure("shuffle", sources, first.dtype, count, picks)

    def argument(self, position: int) -> Node:
        """The pointer to an operand or result of the kernel."""
        return self.pure("argument", (), POINTER, 1, position)

    def thread(self, count: int) -> Node:
        """On a GPU, the number of the one of `count` threads that runs the code."""
        node = self.pure("thread", (), OFFSET, 1, count)
        node.bounds = (0, count - 1)
        return node

    def table(self, data: np.ndarray[Any, Any]) -> Node:
        """The pointer to constants that are part of the code."""
        return self.pure("table", (), POINTER, 1, data.tobytes())

    def call(self, body: Block, pointers: Sequence[Node]) -> None:
        """Run another builder's root, which allocates nothing, with these as its arguments."""
        self.pinned("call", pointers, attribute=body)

    def allocate(self, nbytes: int) -> Node:
        """Scratch memory, which lasts at most as long as the current block."""
        return self.pinned("allocate", (), POINTER, 1, nbytes)

    def seal(self, pointer: Node) -> Node:
        """The pointer through which to read what has been stored so far."""
        return self.pinned("seal", [pointer], POINTER)

    def advance(self, pointer: Node, count: Node, dtype: DType) -> Node:
        """The pointer `count` elements further on. With a vector of counts, a vector of them."""
        if count.number == 0:
            return pointer
        return self.pure("advance", [pointer, count], POINTER, count.lanes, dtype.itemsize)

    def load(self, pointer: Node, dtype: DType, lanes: int, *, is_sealed: bool = True) -> Node:
        """Consecutive elements; or with a vector of pointers, one from each."""
        return (self.pure if is_sealed else self.pinned)("load", [pointer], dtype, lanes)

    def store(self, pointer: Node, value: Node) -> None:
        self.pinned("store", [pointer, value])

    @contextmanager
    def _block(self, *, is_barrier: bool = False) -> Iterator[Block]:
        self._stack.append(block := Block(len(self._stack), is_barrier))
        yield block
        self._stack.pop()

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Within this, code goes in an enclosing block, before the statement that is open there."""
        stack, parallel_depth = self._stack, self._parallel_depth
        self._stack = stack[: depth + 1]
        self._parallel_depth = parallel_depth if self.is_parallel else None
        yield
        self._stack, self._parallel_depth = stack, parallel_depth

    def within_arms(self, depth: int) -> int:
        """The deepest open block that runs no more often than the one at `depth`."""
        while depth < self.depth and not self._stack[depth + 1].params:
            depth += 1
        return depth

    def counter(self, block: Block, count: int) -> Node:
        node = Node(self, block, "counter", (), OFFSET, 1, count)
        node.bounds = (0, count - 1)
        return node

    def loop(
        self,
        count: int | None,
        inits: Sequence[Node],
        body: Callable[[Node, list[Node]], Sequence[Node]],
    ) -> list[Node]:
        """Run `body(counter, state)` at least once; or with no `count`, while state[0] holds."""
        assert count is None or count > 0
        with self._block() as block:
            phis = [Node(self, block, "phi", [x], x.dtype, x.lanes) for x in inits]
            block.params = [self.counter(block, count or 0), *phis]
            for phi, new in zip(phis, body(block.params[0], phis), strict=True):
                assert new.dtype == phi.dtype
                phi.args = [phi.args[0], self.splat(new, phi.lanes)]
        self.pinned("loop", [] if count else phis[:1], attribute=[block])
        return [self.pinned("exit", [phi], phi.dtype, phi.lanes) for phi in phis]

    def branch(self, index: Node, arms: Sequence[Callable[[], Sequence[Node]]]) -> list[Node]:
        """Run the arm that `index` numbers, or the last. Their results must agree in type."""
        blocks, results = [], []
        for arm in arms:
            with self._block(is_barrier=True) as block:
                blocks.append(block)
                results.append(arm())
        statement = self.pinned("branch", [index], attribute=blocks)
        return [
            self.pinned("merge", own, own[0].dtype, own[0].lanes, statement)
            for own in zip(*results, strict=True)
        ]

    def parallel(self, count: int, body: Callable[[Node], object]) -> None:
        """Run `body(counter)` for each counter, in any order and on any thread."""
        assert not self.is_parallel
        with self._block(is_barrier=True) as block:
            self._parallel_depth, block.params = block.depth, [self.counter(block, count)]
            body(block.params[0])
        self._parallel_depth = None
        self.pinned("parallel", [], attribute=[block])


def _origin(node: Node, lane: int) -> Lane:
    if node.op == "lane":
        return node.args[0], node.attribute
    if node.op == "splat":
        return _origin(node.args[0], 0)
    return node, lane if node.lanes > 1 and node.number is None else 0
