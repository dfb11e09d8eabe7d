"""A program as source for `torch.compile`, which unrolls every loop that it is given.

So a long loop stays in Python, and calls a compiled block of a few iterations.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import Branch, Loop, Region, Value
from workbench.experiments.rivals.portable import Portable, block_length, operations_run
from workbench.experiments.rivals.torch_source import Writer, indented, tupled

#: Compiling takes about a tenth of a second for each, and a call of a block as long as fifty.
_MOST_OPERATIONS = 300
_COMPILED = "@torch.compile(dynamic=False)"


def _is_one_graph(region: Region) -> bool:
    return operations_run(region) <= max(_MOST_OPERATIONS, sum(1 for _ in region.walk()))


def _as_state(x: Any, is_active: bool) -> Any:
    """As a block gives it back. It would be compiled again for a first state that differed."""
    x = x.contiguous().clone()
    return x.requires_grad_() if is_active else x


class BlockWriter(Writer):
    def __init__(self, program: Portable, *, selects: bool) -> None:
        """If it `selects`, both arms of a branch run, so that the graph does not end there."""
        super().__init__(program)
        self.scope["as_state"] = _as_state
        self._selects, self._is_inside = selects, False
        self._blocks: list[str] = []
        #: The iterations of each block.
        self.lengths: list[int] = []

    def source(self) -> list[str]:
        if _is_one_graph(self.body):
            self._is_inside = True
            return [_COMPILED, *self.function("program", self.body)]
        main = self.function("program", self.body)
        return [*self._blocks, *main]

    def is_number(self, x: Value) -> bool:
        return False

    def name(self, x: Value) -> str:
        """A block has its own constants: an argument that is one at first is taken to stay so."""
        name = super().name(x)
        if x.is_const and self._is_inside:
            self.scope.setdefault(name := f"{name}_inside", self.converted(x, x.const))
        return name

    def branch(self, op: Branch) -> Iterator[str]:
        if not (self._is_inside and self._selects):
            yield from super().branch(op)
            return
        for k, arm in enumerate(op.regions):
            yield from self.lines(arm)
            for x, own in zip(map(self.name, op.results), map(self.name, arm.results), strict=True):
                choice = f"torch.where({self.name(op.args[0])} >= {k}, {own}, {x})"
                yield f"{x} = {choice if k else own}"

    def _block(self, region: Region, length: int) -> str:
        """Define the region as a function, and give the call of that."""
        name, self._is_inside = f"block{next(self.numbers)}", True
        whole = Region([*region.params, *free_values(region)], region.ops, region.results)
        self._blocks += [_COMPILED, *self.function(name, whole)]
        self._is_inside = False
        self.lengths.append(length)
        return f"{name}{self.names(whole.params)}"

    def loop(self, op: Loop) -> Iterator[str]:
        if self._is_inside or op.length == 0 or not _is_one_graph(op.body):
            yield from super().loop(op)
            return
        state = [x.entry.fresh() for x in op.carries] if op.length else op.body.params
        starts = (f"as_state({self.name(x.init)}, {x.entry.active})" for x in op.carries)
        yield f"{self.names(state)} = {tupled(starts)}"
        if op.length is None:
            yield f"while {self.name(state[0])}:"
            yield from indented([f"{self.names(state)} = {self._block(op.body, 1)}"])
        else:
            yield from self._in_blocks(op, op.length, state)
        yield self.assigned(op.results[: op.carried], state)

    def _in_blocks(self, op: Loop, count: int, state: list[Value]) -> Iterator[str]:
        most = min(count, max(1, int(_MOST_OPERATIONS // max(operations_run(op.body), 1))))
        length, flip = block_length(count, most), ".flip(0)" * op.reverse

        def piece(length: int) -> Region:
            rows, written = (
                [Value(x.row.type.with_shape((length, *x.row.shape))) for x in own]
                for own in (op.reads, op.writes)
            )
            results = [*(x.fresh() for x in state), *written]
            own = replace(op, args=[*state, *rows], results=results, length=length, reverse=False)
            return Region(own.args, [own], results)

        def around(region: Region, lines: list[str], k: str) -> Iterator[str]:
            for x, (array, _) in zip(region.params[op.carried :], op.reads, strict=True):
                yield f"{self.name(x)} = {self.name(array)}_parts[{k}]"
            yield from lines
            yield self.assigned(state, region.results[: op.carried])
            for x, (array, _) in zip(region.results[op.carried :], op.writes, strict=True):
                yield f"{self.name(array)}.append({self.name(x)})"

        for x in (self.name(array) for array, _ in op.reads):
            yield f"{x}_parts = {x}{flip}.split({length})"
        yield from (f"{self.name(x)} = []" for x, _ in op.writes)
        block, rest = piece(length), piece(count % length)
        call = f"{self.names(block.results)} = {self._block(block, length)}"
        yield f"for k in range({count // length}):"
        yield from indented(around(block, [call], "k"))
        if count % length:
            # These few run eagerly, since they would be compiled as another block.
            yield from around(rest, list(Writer.loop(self, cast(Loop, rest.ops[0]))), "-1")
        yield from (f"{self.name(x)} = torch.cat({self.name(x)}){flip}" for x, _ in op.writes)
