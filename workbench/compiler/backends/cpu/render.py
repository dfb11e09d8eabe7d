"""Kernel IR as the text of an LLVM module, which defines `@kernel(buffers, team)`."""

from collections.abc import Iterator

from workbench.compiler.backends.kernel.ir import Block, Node, blocks_of
from workbench.compiler.backends.kernel.memory import ALIGNMENT
from workbench.compiler.backends.llvm.instructions import Function
from workbench.compiler.backends.llvm.module import Module, type_of

#: The system maps this much memory afresh for each call, which is quicker in huge pages.
_FRESH_BYTES, _HUGE_PAGE, _MADV_HUGEPAGE = 2**25, 2**21, 14


def render(body: Block, module: Module, arguments: int, *, is_linux: bool) -> str:
    """The scratch memory is the buffer after the kernel's `arguments`."""
    main = _Function(module)
    main.lines += [
        f"%scratch.at = getelementptr ptr, ptr %buffers, i64 {arguments}",
        "%scratch = load ptr, ptr %scratch.at",
        f"%scratch.end = getelementptr i8, ptr %scratch, i64 {ALIGNMENT - 1}",
        f"%shared = call ptr @llvm.ptrmask(ptr %scratch.end, i64 -{ALIGNMENT})",
    ]
    if is_linux and (nbytes := module.scratch.nbytes(module.threads)) >= _FRESH_BYTES:
        module.declarations.add("declare i32 @madvise(ptr, i64, i32)")
        inside = main.emit(f"getelementptr i8, ptr %scratch, i64 {_HUGE_PAGE}")
        start = main.emit(f"call ptr @llvm.ptrmask(ptr {inside}, i64 -{_HUGE_PAGE})")
        length = (nbytes // _HUGE_PAGE - 1) * _HUGE_PAGE
        main.emit(f"call i32 @madvise(ptr {start}, i64 {length}, i32 {_MADV_HUGEPAGE})")
    main.block(body)
    module.define("void @kernel(ptr %buffers, ptr %team)", [*main.stack, *main.lines, "ret void"])
    return "\n".join([*sorted(module.declarations), *module.functions.values()])


class _Function(Function):
    def _argument(self, x: Node) -> str:
        place = self.emit(f"getelementptr ptr, ptr %buffers, i64 {x.attribute}")
        return self.emit(f"load ptr, ptr {place}")

    def _table(self, x: Node) -> str:
        return self.module.table(x.attribute)

    def _call(self, x: Node) -> None:
        """As the kernel does, a subroutine takes a list of pointers."""
        if x.attribute not in self.module.subroutines:
            own, name = _Function(self.module), self.fresh("@subroutine")
            own.block(x.attribute)
            self.module.define(
                f"void {name}(ptr %buffers)", [*own.lines, "ret void"], "noinline #0"
            )
            self.module.subroutines[x.attribute] = name
        self.stack.append(f"{(frame := self.fresh())} = alloca [{len(x.args)} x ptr]")
        for k, pointer in enumerate(x.args):
            place = self.emit(f"getelementptr ptr, ptr {frame}, i64 {k}")
            self.lines.append(f"store {self.typed(pointer)}, ptr {place}")
        self.lines.append(f"call void {self.module.subroutines[x.attribute]}(ptr {frame})")

    def _allocate(self, x: Node) -> str:
        is_private, offset = self.module.scratch.places[x]
        base = "%private" if is_private else "%shared"
        return self.emit(f"getelementptr i8, ptr {base}, i64 {offset}")

    def _parallel(self, x: Node) -> None:
        """The body becomes a function of a range of counters. What it captures is on our stack."""
        (body,), module, scratch = x.attribute, self.module, self.module.scratch
        captured, name, frame = list(_captured(body)), self.fresh("@task"), self.fresh()
        record = f"{{{', '.join(['ptr', 'ptr', *map(type_of, captured)])}}}"
        self.stack.append(f"{frame} = alloca {record}")
        task = _Function(module)
        given = ["ptr %buffers", "ptr %shared", *map(self.typed, captured)]
        task.names = {own: task.fresh() for own in captured}
        for k, (typed, own) in enumerate(
            zip(given, ["%buffers", "%shared", *task.names.values()], strict=True)
        ):
            field = f"getelementptr {record}, ptr {{}}, i32 0, i32 {k}".rpartition("{}")
            self.lines.append(f"store {typed}, ptr {self.emit(field[0] + frame + field[2])}")
            type = "ptr" if k < 2 else type_of(captured[k - 2])
            task.lines.append(
                f"{own} = load {type}, ptr {task.emit(field[0] + '%frame' + field[2])}"
            )
        offset = task.emit(
            f"add i64 {task.emit(f'mul i64 %thread, {scratch.private}')}, {scratch.shared}"
        )
        task.lines.append(f"%private = getelementptr i8, ptr %shared, i64 {offset}")
        task.counted(body, "%first", "%limit")
        signature = f"void {name}(ptr %frame, i64 %thread, i64 %first, i64 %limit)"
        module.define(signature, [*task.stack, *task.lines, "ret void"])
        count = body.params[0].attribute
        tasks = min(count, module.threads * (8 if scratch.private else 1))
        self.lines.append(
            f"call void @team_fork(ptr %team, ptr {name}, ptr {frame}, i64 {count}, i64 {tasks})"
        )


def _captured(body: Block) -> Iterator[Node]:
    inside = dict.fromkeys(body.walk())
    used = dict.fromkeys(arg for node in inside for arg in node.args)
    return (x for x in used if x not in inside and x.op != "constant" and not blocks_of(x))
