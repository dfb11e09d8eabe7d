"""Arrays inside a kernel. A view gives the elements at a position, wherever they are held."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from workbench.compiler.backends.kernel.indices import ZERO, Index, Position, dot, lanes_of
from workbench.compiler.backends.kernel.ir import OFFSET, Block, KernelBuilder, Lane, Node
from workbench.compiler.backends.kernel.layout import Layout, extent, row_major
from workbench.compiler.ir.nodes import Shape, Type


@dataclass
class Probe:
    """What a trial evaluation, which emits no code, finds out about some views."""

    #: The position that is evaluated. Each index is a counter over its whole axis.
    position: Position
    #: For each counter, the values at which a concatenation or a pad changes its source.
    cuts: dict[Node, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: The addresses that are read, as offsets in their buffers.
    reads: list[Index] = field(default_factory=list)
    #: The depth of the innermost block whose values are needed.
    depth: int = 0
    #: About how many instructions an element takes.
    cost: float = 0
    seen: set[object] = field(default_factory=set)

    def counter(self, axis: int) -> Node | None:
        terms = self.position[axis].terms
        return terms[0][0] if terms else None

    def cuts_along(self, axis: int) -> set[int]:
        return self.cuts[counter] if (counter := self.counter(axis)) else set()

    def is_contiguous(self, axis: int) -> bool:
        counter = self.counter(axis)
        return all(step == 1 for x in self.reads for node, step in x.terms if node is counter)


class ViewBuilder(KernelBuilder):
    probe: Probe | None = None

    @contextmanager
    def probing(self, shape: Shape) -> Iterator[Probe]:
        with self._block(is_barrier=True) as block:
            self.probe = Probe(tuple(Index.of(self.counter(block, n)) for n in shape))
            yield self.probe
            self.probe = None

    def buffer(self, type: Type, strides: Shape) -> Buffer:
        pointer = self.allocate(extent(type.shape, strides, type.dtype))
        return Buffer(self, type, pointer, strides, storage=object())


class View(ABC):
    b: ViewBuilder
    type: Type

    @abstractmethod
    def at(self, position: Position) -> Node:
        """The elements at a position that is in bounds. A scalar stands for equal lanes."""


@dataclass(eq=False)
class Buffer(View):
    b: ViewBuilder
    type: Type
    pointer: Node
    strides: Shape
    start: Index = ZERO
    #: Identifies the memory, if this is the whole of a scratch buffer.
    storage: object = None

    def sealed(self) -> Buffer:
        return replace(self, pointer=self.b.seal(self.pointer))

    def part(self, type: Type, starts: Sequence[Index]) -> Buffer:
        """A window, whose shape leaves out any leading axes."""
        strides = self.strides[len(self.strides) - len(type.shape) :]
        return Buffer(self.b, type, self.pointer, strides, self.start + dot(starts, self.strides))

    def _offset(self, position: Position) -> Index:
        for index, n in zip(position, self.type.shape, strict=True):
            low, high = index.bounds
            if low < 0 or high >= n:
                raise IndexError(f"a kernel's index from {low} to {high} is outside {self.type}")
        return self.start + dot(position, self.strides)

    def _readable(self, position: Position) -> range:
        """The static offsets that stay within the array, whatever the position's terms are."""
        low, high = Index(terms=dot(position, self.strides).terms).bounds
        size = extent(self.type.shape, self.strides, self.type.dtype) // self.type.dtype.itemsize
        return range(self.start.offsets[0] - low, self.start.offsets[0] + size - high)

    def _address(self, terms: Iterable[tuple[Node, int]], offset: int = 0) -> Node:
        b, pointer, dtype = self.b, self.pointer, self.type.dtype
        for node, factor in terms:
            pointer = b.advance(pointer, node if factor == 1 else node * factor, dtype)
        return b.advance(pointer, b.constant(offset, OFFSET), dtype)

    def address(self, position: Position) -> Node:
        """The pointer to one element."""
        offset = self._offset(position)
        return self._address(offset.outermost_first(), *offset.offsets)

    def _scattered(self, offset: Index) -> Node | None:
        """A vector of pointers, if the lanes' distances are known only at run time."""
        if all(node.lanes == 1 for node, _ in offset.terms):
            return None
        base = self._address(x for x in offset.outermost_first() if x[0].lanes == 1)
        rest = Index(offset.offsets, tuple(x for x in offset.terms if x[0].lanes > 1))
        return self.b.advance(base, rest.node(self.b), self.type.dtype)

    def at(self, position: Position, *, is_sealed: bool = True) -> Node:
        b, dtype = self.b, self.type.dtype
        if b.probe:
            b.probe.reads.append(dot(position, self.strides))
            needed = [self.pointer, *(node for node, _ in self.start.terms)]
            b.probe.depth = max(b.probe.depth, *(x.block.depth for x in needed))
            b.probe.cost += 1
            return b.constant(0, dtype)
        offset = self._offset(position)
        if pointers := self._scattered(offset):
            return b.load(pointers, dtype, pointers.lanes, is_sealed=is_sealed)
        found: dict[int, Lane] = {}
        for first, count in _windows(offset.offsets, self._readable(position)):
            address = self._address(offset.outermost_first(), first)
            node = b.load(address, dtype, count, is_sealed=is_sealed)
            found = {first + k: (node, k) for k in range(count)} | found
        return b.assemble([found[x] for x in offset.offsets])

    def put(self, position: Position, value: Node) -> None:
        """Store at a position whose lanes are all different elements."""
        b, offset = self.b, self._offset(position)
        if pointers := self._scattered(offset):
            b.store(pointers, b.splat(value, pointers.lanes))
            return
        lanes = {x: (value, k) for k, x in enumerate(offset.offsets)}
        for first in sorted(x for x in lanes if x - 1 not in lanes):
            count = next(k for k in range(1, len(lanes) + 1) if first + k not in lanes)
            run = b.assemble([lanes[first + k] for k in range(count)])
            b.store(self._address(offset.outermost_first(), first), b.splat(run, count))


def _windows(offsets: Sequence[int], readable: range) -> Iterator[tuple[int, int]]:
    """The starts and lengths of loads that cover `offsets`: whole vectors, where they fit."""
    left, most = sorted(set(offsets)), 1 << (len(offsets) - 1).bit_length()
    while left:
        near = [x for x in left if x < left[0] + most]
        span = near[-1] - near[0] + 1
        whole = 1 << (span - 1).bit_length()
        if whole <= len(readable):
            yield min(near[0], readable.stop - whole), whole
        else:
            yield near[0], span
        left = left[len(near) :]


class Registers(View):
    """A small array, as vectors at static positions."""

    def __init__(self, b: ViewBuilder, type: Type, packs: Iterable[tuple[Position, Node]]) -> None:
        self.b, self.type, self.packs = b, type, dict(packs)
        self._strides = row_major(type.shape)
        self._lanes: dict[int, Lane] = {}
        self._spilled: Buffer | None = None

    @classmethod
    def of(
        cls, b: ViewBuilder, type: Type, layout: Layout, element: Callable[[Position], Node]
    ) -> Registers:
        return cls(b, type, [(pack, element(pack)) for pack in layout.packs])

    @property
    def _block(self) -> Block:
        return max((node.block for node in self.packs.values()), key=lambda block: block.depth)

    def at(self, position: Position) -> Node:
        if self.b.probe:
            self.b.probe.depth = max(self.b.probe.depth, self._block.depth)
            return self.b.constant(0, self.type.dtype)
        if node := self.packs.get(position):
            return node
        if (flat := dot(position, self._strides)).terms:
            return self._in_memory().at(position)
        if not self._lanes:
            for pack, node in self.packs.items():
                self._lanes |= {
                    x: (node, k) for k, x in enumerate(dot(pack, self._strides).offsets)
                }
        return self.b.assemble([self._lanes[x] for x in flat.offsets])

    def _in_memory(self) -> Buffer:
        """A copy for indices that are not static, made where the values are defined."""
        if self._spilled is None:
            widest = max(self.packs, key=lanes_of)
            axis = max(reversed(range(len(widest))), key=lambda k: len(set(widest[k].offsets)))
            with self.b.hoisted(self._block.depth):
                buffer = self.b.buffer(self.type, Layout(self.type.shape, axis, 1).strides)
                for pack, node in self.packs.items():
                    buffer.put(pack, node)
                self._spilled = buffer.sealed()
        return self._spilled


class Mapped(View):
    """An array whose elements are worked out where they are used."""

    def __init__(self, b: ViewBuilder, type: Type, element: Callable[[Position], Node]) -> None:
        self.b, self.type, self._element = b, type, element
        self._known: dict[Position, Node] = {}

    def at(self, position: Position) -> Node:
        if probe := self.b.probe:
            if (self, position) not in probe.seen:
                probe.seen.add((self, position))
                self._element(position)
            return self.b.constant(0, self.type.dtype)
        node = self._known.get(position)
        if node is None or not self.b.is_visible(node):
            node = self._known[position] = self._element(position)
        return node


def window(view: View, type: Type, starts: Sequence[Index]) -> View:
    """Part of an array, whose shape leaves out any leading axes."""
    if isinstance(view, Buffer):
        return view.part(type, starts)
    dropped = len(starts) - len(type.shape)

    def element(position: Position) -> Node:
        if view.b.probe:
            depths = (node.block.depth for index in starts for node, _ in index.terms)
            view.b.probe.depth = max([view.b.probe.depth, *depths])
        moved = (x + start for x, start in zip(position, starts[dropped:], strict=True))
        return view.at((*starts[:dropped], *moved))

    return Mapped(view.b, type, element)
