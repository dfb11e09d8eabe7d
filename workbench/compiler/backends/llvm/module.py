"""The text of an LLVM module: its types, literals and functions.

A vector's length is rounded up to a power of two, since LLVM takes any other apart into scalars
between basic blocks. The spare lanes are cut off wherever they could be seen.
"""

import struct
from collections.abc import Sequence
from itertools import count
from typing import Any

from workbench.compiler.backends.kernel.ir import POINTER, Block, DType, Node
from workbench.compiler.backends.kernel.memory import ALIGNMENT, Scratch
from workbench.compiler.ir.nodes import Source

#: A comment that is followed by the number of a line's source.
MARK = " ; source "


def element_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return "ptr" if dtype == POINTER else "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def type_of(x: Node) -> str:
    return vector_type(element_type(x.dtype), padded(x.lanes))


def literal(x: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        return f"0x{struct.pack('>d', float(x)).hex()}"
    return str(int(x))


def shuffle_mask(picks: Sequence[int | None]) -> str:
    lanes = ", ".join(f"i32 {'poison' if k is None else k}" for k in picks)
    return f"<{len(picks)} x i32> <{lanes}>"


class Module:
    def __init__(self, scratch: Scratch, threads: int, sources: list[Source] | None) -> None:
        self.scratch, self.threads, self._sources = scratch, threads, sources
        self.declarations: set[str] = set()
        self.functions: dict[str, str] = {}
        self.subroutines: dict[Block, str] = {}
        self._tables: dict[bytes, str] = {}
        self.numbers = count()

    def mark(self, lines: list[str], first: int, source: Source | None) -> None:
        """If it keeps a list of sources, note this one on the lines from `first` that have none."""
        if self._sources is not None and source is not None:
            self._sources += [source] * (source not in self._sources)
            mark = f"{MARK}{self._sources.index(source) + 1}"
            lines[first:] = (x if MARK in x else x + mark for x in lines[first:])

    def table(self, data: bytes) -> str:
        if data not in self._tables:
            name = self._tables[data] = f"@table{next(self.numbers)}"
            text = "\\" + data.hex("\\")
            array = f'[{len(data)} x i8] c"{text}"'
            self.declarations.add(f"{name} = private constant {array}, align {ALIGNMENT}")
        return self._tables[data]

    def define(self, signature: str, lines: list[str], attributes: str = "#0") -> None:
        head = f"define internal {signature} {attributes} {{"
        self.functions[signature] = "\n  ".join([head, "entry:", *lines]) + "\n}"

    def library(self, name: str, like: Node, arity: int) -> str:
        """A function that applies the C library's to each lane of its operands."""
        element, type, lanes = element_type(like.dtype), type_of(like), padded(like.lanes)
        symbol = f"@{name}{'f' * (element == 'float')}"
        self.declarations.add(f"declare {element} {symbol}({', '.join([element] * arity)})")
        if lanes == 1:
            return symbol
        operands, own = range(arity), f"{symbol}.{lanes}"
        self.define(
            f"{type} {own}({', '.join(f'{type} %x{k}' for k in operands)})",
            [
                "br label %lane",
                "lane: %k = phi i32 [0, %entry], [%next, %lane]",
                f"%old = phi {type} [poison, %entry], [%new, %lane]",
                *(f"%y{k} = extractelement {type} %x{k}, i32 %k" for k in operands),
                f"%z = call {element} {symbol}({', '.join(f'{element} %y{k}' for k in operands)})",
                f"%new = insertelement {type} %old, {element} %z, i32 %k",
                "%next = add i32 %k, 1",
                f"%more = icmp ult i32 %next, {lanes}",
                "br i1 %more, label %lane, label %done",
                f"done: ret {type} %new",
            ],
            "noinline #0",
        )
        return own
