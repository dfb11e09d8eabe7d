"""Small loops in LLVM's IR, each of which saturates one resource of a core.

They do not go through the kernel back end, so that its faults cannot lower the limit.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from workbench.compiler.backends.cpu.machine import Machine
from workbench.diagnostics.roofline.operations import (
    ADDITION,
    DIVISION,
    FUNCTION,
    MULTIPLICATION,
    Unit,
)

PRECISIONS = 4, 8
#: A probe of memory takes this many runs of addresses at once, which prefetchers need to keep up.
_STREAMS = 4

#: Independent chains hide the latency, if the registers hold them: this share of those.
_BUSY_REGISTERS = 0.75
#: The terms of a polynomial that gives the exponential to about the last bit.
_TERMS = {4: 6, 8: 12}


class Probe(NamedTuple):
    """`run(address, iterations)` loads its state from the address, and stores it there again."""

    run: Callable[[int, int], None]
    #: The operations, or the bytes, of one iteration.
    work: int


class _Code:
    """The body of a loop on numbers of `precision` bytes, `lanes` at a time."""

    def __init__(self, precision: int, lanes: int) -> None:
        self.precision, self.lanes, self.lines = precision, lanes, list[str]()
        self.scalar = "float" if precision == 4 else "double"
        self.type = self.vector(self.scalar)

    def vector(self, scalar: str) -> str:
        return f"<{self.lanes} x {scalar}>"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def splat(self, scalar: str, literal: object) -> str:
        return f"<{', '.join([f'{scalar} {literal}'] * self.lanes)}>"

    def number(self, x: float) -> str:
        rounded = np.float64(np.dtype(f"f{self.precision}").type(x))
        return self.splat(self.scalar, f"0x{int(rounded.view(np.uint64)):016X}")

    def binary(self, name: str, x: str, y: str) -> str:
        return self.emit(f"{name} contract {self.type} {x}, {y}")

    def fma(self, x: str, y: str, z: str) -> str:
        return self.binary("fadd", self.binary("fmul", x, y), z)

    def decay(self, x: str) -> str:
        """exp(-x) in its shortest form: with no care for overflow, and by Estrin's scheme."""
        mantissa, whole = np.finfo(f"f{self.precision}").nmant, f"i{8 * self.precision}"
        shifter, integers = 1.5 * 2.0**mantissa, self.vector(whole)
        shifted = self.fma(x, self.number(-1 / math.log(2)), self.number(shifter))
        r = self.fma(
            self.binary("fsub", shifted, self.number(shifter)), self.number(math.log(2)), x
        )
        terms = [self.number((-1) ** k / math.factorial(k)) for k in range(_TERMS[self.precision])]
        while len(terms) > 1:
            pairs = [self.fma(b, r, a) for a, b in zip(terms[::2], terms[1::2], strict=False)]
            terms, r = pairs + terms[2 * len(pairs) :], self.binary("fmul", r, r)
        k, p = (self.emit(f"bitcast {self.type} {y} to {integers}") for y in (shifted, terms[0]))
        exponent = self.emit(f"shl {integers} {k}, {self.splat(whole, mantissa)}")
        total = self.emit(f"add {integers} {p}, {exponent}")
        return self.emit(f"bitcast {integers} {total} to {self.type}")

    def step(self, unit: Unit, x: str, chain: int) -> str:
        """Some processors have adders beside their multipliers, so every other sum uses those."""
        if unit is FUNCTION:
            return self.decay(x)
        if unit is DIVISION:
            return self.binary("fdiv", self.number(1.7), x)
        if unit is MULTIPLICATION:
            return self.binary("fmul", x, self.number(1 + 2**-20))
        if chain % 2 == 0:
            return self.binary("fadd", x, self.number(0.3))
        return self.fma(x, self.number(0.3), self.number(0.3))

    def loop(self, name: str, steps: list[str]) -> str:
        """`steps` are the next values of `%x0`, `%x1` and so on."""
        type, chains = self.type, range(len(steps))
        return "\n".join(
            [
                f"define void @{name}(ptr %data, i64 %count) #0 {{\nentry:",
                *(f"%at{k} = getelementptr {type}, ptr %data, i64 {k}" for k in chains),
                *(f"%first{k} = load {type}, ptr %at{k}, align 4" for k in chains),
                "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
                *(f"%x{k} = phi {type} [%first{k}, %entry], [{steps[k]}, %loop]" for k in chains),
                *self.lines,
                "%next = add i64 %i, 1\n%again = icmp ult i64 %next, %count",
                "br i1 %again, label %loop, label %exit\nexit:",
                *(f"store {type} {steps[k]}, ptr %at{k}, align 4" for k in chains),
                "ret void\n}",
            ]
        )


def _arithmetic(name: str, unit: Unit, precision: int, lanes: int, chains: int) -> str:
    code = _Code(precision, lanes)
    return code.loop(name, [code.step(unit, f"%x{k}", k) for k in range(chains)])


def _reading(name: str, lanes: int) -> str:
    """The first two words of its data are the first index, and a mask that wraps the index."""
    code, steps = _Code(8, lanes), []
    words = code.emit(f"bitcast {code.type} %first0 to {code.vector('i64')}")
    start, mask = (code.emit(f"extractelement {code.vector('i64')} {words}, i64 {k}") for k in "01")
    length = code.emit(f"add i64 {mask}, 2")
    index = code.emit(f"and i64 {code.emit(f'add i64 {start}, %i')}, {mask}")
    for k in range(_STREAMS):
        place = code.emit(f"add i64 {code.emit(f'mul i64 {length}, {k}')}, {index}")
        address = code.emit(f"getelementptr {code.type}, ptr %data, i64 {place}")
        code.emit(f"load volatile {code.type}, ptr {address}, align 4")
        steps.append(f"%x{k}")
    return code.loop(name, steps)


class Probes(NamedTuple):
    throughput: dict[tuple[Unit, int], Probe]
    latency: dict[tuple[Unit, int], Probe]
    reading: Probe


@cache
def probes(machine: Machine) -> Probes:
    width, busy = machine.vector_bytes, int(_BUSY_REGISTERS * machine.registers)
    chains = {ADDITION: busy, MULTIPLICATION: busy, DIVISION: 4, FUNCTION: busy // 3}
    sources = {"reading": (_reading("reading", width // 8), _STREAMS * width)}
    keys = {f"{unit.value}{size}": (unit, size) for unit in Unit for size in PRECISIONS}
    for name, (unit, size) in keys.items():
        lanes, count = width // size, chains[unit]
        sources[f"many_{name}"] = (
            _arithmetic(f"many_{name}", unit, size, lanes, count),
            lanes * count,
        )
        sources[f"one_{name}"] = _arithmetic(f"one_{name}", unit, size, 1, 1), 1
    code = machine.object_code("\n".join(source for source, _ in sources.values()))
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for name in sources:
        builder.export_symbol(name)
    jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    library = builder.link(jit, "probes")
    # The code stays until the process ends, as a kernel's does.
    library.detach()
    jit.detach()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    built = {name: Probe(signature(library[name]), work) for name, (_, work) in sources.items()}
    many, one = ({key: built[f"{x}_{name}"] for name, key in keys.items()} for x in ("many", "one"))
    return Probes(many, one, built["reading"])
