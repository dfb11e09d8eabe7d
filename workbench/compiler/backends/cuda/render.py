"""One thread's kernel IR as the text of an LLVM module for NVPTX, which defines `@kernel`.

A thread's buffers, such as its tape, are interleaved word by word with those of the others in its
warp. So the warp's accesses at one offset are to neighbouring words, and coalesce. A word belongs
to one thread for good, whatever is stored in it, so threads that diverge cannot meet.
"""

from typing import NamedTuple

from workbench.compiler.backends.kernel.ir import OFFSET, POINTER, Block, Node
from workbench.compiler.backends.kernel.memory import buffers_of
from workbench.compiler.backends.llvm.instructions import Function
from workbench.compiler.backends.llvm.module import Module

WARP = 32
LIBDEVICE_PREFIX = "__nv_"


class Grid(NamedTuple):
    threads: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.threads // self.block)

    @property
    def group(self) -> int:
        """The threads whose buffers are interleaved."""
        return min(self.threads, WARP)

    def scratch_bytes(self, each: int) -> int:
        return each * (self.threads + -self.threads % self.group)


def render(body: Block, module: Module, grid: Grid, operands: int, results: int) -> str:
    """Its parameters are the pointers to its operands, its results and its scratch memory."""
    private = {x for x, buffers in buffers_of(body).items() if buffers}
    accesses = (x for x in body.walk() if x.op in ("load", "store") and x.args[0] in private)
    word = max(map(_itemsize, accesses), default=1)
    for x in private:
        assert all(arg in private for arg in x.args if arg.dtype == POINTER)
    for x in private:
        x.dtype = OFFSET
    main = _Function(module, grid, word)
    main.lines += [
        "%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
        "%within = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
        f"%first = mul nuw i32 %block, {grid.block}",
        "%number = add nuw i32 %first, %within",
        "%thread = zext i32 %number to i64",
        f"%is.needed = icmp ult i64 %thread, {grid.threads}",
        "br i1 %is.needed, label %needed, label %spare",
        "spare:",
        "ret void",
    ]
    main.start("needed")
    main.lines += [
        f"%lane = urem i64 %thread, {grid.group}",
        "%leader = sub i64 %thread, %lane",
        f"%group.at = mul i64 %leader, {module.scratch.shared}",
        f"%lane.at = mul i64 %lane, {word}",
        "%own.at = add i64 %group.at, %lane.at",
        "%own = getelementptr inbounds i8, ptr %scratch, i64 %own.at",
    ]
    main.block(body)
    names = [*(f"%argument{k}" for k in range(operands + results)), "%scratch"]
    params = (f"ptr noalias{' readonly' * (k < operands)} {x}" for k, x in enumerate(names))
    head = f'ptx_kernel void @kernel({", ".join(params)}) nounwind "nvvm.maxntid"="{grid.block}"'
    code = "\n  ".join([f"define {head} {{", "entry:", *main.lines, "ret void"]) + "\n}"
    return "\n".join([*sorted(module.declarations), code])


def _itemsize(access: Node) -> int:
    return (access.args[1] if access.op == "store" else access).dtype.itemsize


class _Function(Function):
    """A pointer into a thread's own buffers is an offset, as if they were not interleaved."""

    def __init__(self, module: Module, grid: Grid, word: int) -> None:
        super().__init__(module)
        self._group, self._word = grid.group, word

    def library(self, name: str, like: Node, arity: int) -> str:
        return super().library(LIBDEVICE_PREFIX + name, like, arity)

    def _thread(self, x: Node) -> str:
        return "%thread"

    def _argument(self, x: Node) -> str:
        return f"%argument{x.attribute}"

    def _allocate(self, x: Node) -> str:
        return str(self.module.scratch.places[x][1])

    def _advance(self, x: Node) -> str:
        if x.dtype == POINTER:
            return super()._advance(x)
        distance = self.emit(f"mul nsw {self.typed(x.args[1])}, {x.attribute}")
        return self.emit(f"add nsw {self.typed(x.args[0])}, {distance}")

    def address(self, pointer: Node, itemsize: int) -> str:
        if pointer.dtype == POINTER:
            return super().address(pointer, itemsize)
        offset, base = self.name(pointer), "%own"
        if itemsize < self._word:
            within = self.emit(f"and i64 {offset}, {self._word - 1}")
            base = self.emit(f"getelementptr inbounds i8, ptr {base}, i64 {within}")
            offset = self.emit(f"sub i64 {offset}, {within}")
        row = f"[{self._group} x i8]"
        return "ptr " + self.emit(f"getelementptr inbounds {row}, ptr {base}, i64 {offset}")
