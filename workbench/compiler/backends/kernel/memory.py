"""Dead code elimination, and the placing of a kernel's buffers in its scratch memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.compiler.backends.kernel.ir import POINTER, Block, Node, blocks_of

ALIGNMENT = 64
#: Large buffers are staggered, so that equal indices into them do not meet in the cache.
_PAGE, _STAGGER = 4096, 3 * ALIGNMENT


def prune(body: Block) -> None:
    """Drop, in place, what no store, no call and no loop's or branch's test needs."""
    work = [x for x in body.walk() if x.op in ("store", "call") or blocks_of(x)]
    live = set(work)
    while work:
        fresh = [x for x in work.pop().args if x not in live]
        live.update(fresh)
        work += fresh

    def sweep(block: Block) -> None:
        block.params[1:] = [x for x in block.params[1:] if x in live]
        block.nodes = [x for x in block.nodes if x in live]
        for node in block.nodes:
            for inner in blocks_of(node):
                sweep(inner)

    sweep(body)


@dataclass
class Scratch:
    """The shared part comes first, and then a private part for each thread."""

    shared: int = 0
    private: int = 0
    #: For each `allocate`, whether it is private, and its offset in that part.
    places: dict[Node, tuple[bool, int]] = field(default_factory=dict)

    def nbytes(self, threads: int) -> int:
        """With room to align the start."""
        return self.shared + threads * self.private + ALIGNMENT


def buffers_of(body: Block) -> dict[Node, set[Node]]:
    """For each pointer, the buffers that it may point into."""
    pointers = [x for x in body.walk() if x.dtype == POINTER]
    found = defaultdict(set, {x: {x} for x in pointers if x.op == "allocate"})
    size = -1
    while size < (size := sum(map(len, found.values()))):
        for x in pointers:
            found[x].update(*(found[arg] for arg in x.args if arg.dtype == POINTER))
    return found


def _lifetimes(body: Block) -> Iterator[tuple[Node, bool, int, int]]:
    """A buffer lasts until the end of the last statement of its own block that uses it."""
    sources, clock = buffers_of(body), 0
    spans: dict[Node, tuple[bool, int]] = {}
    ends: dict[Node, int] = {}

    def visit(block: Block, is_private: bool) -> set[Node]:
        nonlocal clock
        outer = set[Node]()
        for node in block.nodes:
            clock += 1
            if node.op == "allocate":
                spans[node], ends[node] = (is_private, clock), clock
            used = {x for arg in node.args if arg.dtype == POINTER for x in sources[arg]}
            for inner in blocks_of(node):
                used |= visit(inner, is_private or node.op == "parallel")
            ends.update((x, clock) for x in used if x.block is block)
            outer.update(x for x in used if x.block is not block)
        return outer

    visit(body, False)
    return ((x, is_private, start, ends[x]) for x, (is_private, start) in spans.items())


def placed(body: Block) -> Scratch:
    """Each buffer takes the first gap that is large enough."""
    scratch = Scratch()
    taken: dict[bool, list[tuple[int, int, int]]] = {False: [], True: []}
    for node, is_private, start, end in _lifetimes(body):
        size = node.attribute + -node.attribute % ALIGNMENT + _STAGGER * (node.attribute >= _PAGE)
        own = taken[is_private] = sorted(x for x in taken[is_private] if x[2] >= start)
        offset = 0
        for first, limit, _ in own:
            if offset + size <= first:
                break
            offset = limit
        own.append((offset, offset + size, end))
        scratch.places[node] = is_private, offset
        if is_private:
            scratch.private = max(scratch.private, offset + size)
        else:
            scratch.shared = max(scratch.shared, offset + size)
    return scratch
