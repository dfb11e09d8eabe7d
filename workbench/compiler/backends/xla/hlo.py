"""What an executable does, read from the text of its optimised HLO."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from workbench.compiler.backends.cpu.loading import TARGET_PREFIX

_HEAD = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"([a-z]+\d+|pred)\[([\d,]*)\]")

FREE = frozenset("parameter constant tuple get-tuple-element bitcast opt-barrier".split())
_MOVING = frozenset(
    """broadcast concatenate copy dynamic-slice dynamic-update-slice iota pad reshape reverse slice
    transpose""".split()
)
_COSTLY = frozenset(
    """atan2 cosine divide erf exponential exponential-minus-one log log-plus-one logistic power
    rsqrt sine sqrt tanh""".split()
)
#: A kernel is of the first of these kinds that it has an operation of, or else "elementwise".
#: A kernel of our own is of the kind "generated".
_KINDS = {
    "convolution": "convolution",
    "dot": "dot",
    "custom-call": "library",
    "scatter": "indexed",
    "gather": "indexed",
    "reduce": "sum",
    "reduce-window": "sum",
}


class Instruction(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * int(re.sub(r"\D", "", self.dtype) or 8) // 8

    @property
    def trip_count(self) -> int | None:
        iterations = self.attribute(r'"known_trip_count":\{"n":"(\d+)"')
        return int(iterations) if iterations else None

    def attribute(self, pattern: str) -> str | None:
        return found[1] if (found := re.search(pattern, self.attributes)) else None


#: Its instructions by name, in order.
Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    name: str
    kind: str
    #: The elements of the largest array that it reads or writes.
    size: int
    #: How often a call starts it. A loop that ends when its data say so counts as one iteration.
    runs: int
    #: What it does in one run, such as "written" and "costly", in elements.
    work: Counter[str]


class Module:
    def __init__(self, hlo: str) -> None:
        self._computations: dict[str, Computation] = {}
        own = self.entry = Computation()
        for line in hlo.splitlines():
            if head := _HEAD.match(line):
                own = self._computations[head[2]] = {}
                self.entry = own if head[1] else self.entry
            elif found := _INSTRUCTION.match(line):
                name, types, opcode, operands, attributes = found.groups("")
                dtype, lengths = next(iter(_ARRAY.findall(types)), ("", ""))
                shape = tuple(map(int, filter(None, lengths.split(","))))
                names = re.findall(r"%([\w.-]+)", operands)
                own[name] = Instruction(name, dtype, shape, opcode, names, attributes)

    def kernels(self) -> list[Kernel]:
        return list(self._kernels(self.entry, 1))

    def called(self, x: Instruction) -> list[Computation]:
        """A loop's body, a branch's arms, or what a call or a fusion runs."""
        if key := {"while": "body", "call": "to_apply", "fusion": "calls"}.get(x.opcode):
            names = re.findall(rf"\b{key}=%?([\w.-]+)", x.attributes)
        else:
            listed = re.findall(r"_computations?=(\{.*?\}|[%\w.-]+)", x.attributes)
            names = re.findall(r"[\w.-]+", " ".join(listed))
        return [self._computations[name] for name in names if name in self._computations]

    def is_in_order(self, own: Computation, nbytes: float) -> bool:
        """Whether each kernel that touches over `nbytes` waits for the last one that does."""
        waiting: set[str] | None = None
        for x in own.values():
            is_behind = waiting is None or not waiting.isdisjoint(x.operands)
            if x.opcode not in FREE and self._touched(x, own) > nbytes:
                if not is_behind:
                    return False
                waiting = {x.name}
            elif waiting and is_behind:
                waiting.add(x.name)
        return True

    def _touched(self, x: Instruction, around: Computation) -> int:
        inner = () if x.opcode == "fusion" else self.called(x)
        inside = (self._touched(y, own) for own in inner for y in own.values())
        read = sum(around[name].nbytes for name in x.operands if name in around)
        return max([x.nbytes + read, *inside])

    def _called(self, x: Instruction) -> Computation:
        return next(iter(self.called(x)), {})

    def _kernels(self, own: Computation, runs: int) -> Iterator[Kernel]:
        for x in own.values():
            if x.opcode in ("while", "call", "conditional"):
                yield from self._kernels(self._called(x), runs * (x.trip_count or 1))
            elif x.opcode not in FREE:
                yield self._kernel(x, own, runs)

    def _kernel(self, x: Instruction, around: Computation, runs: int) -> Kernel:
        inside = self._called(x) if x.opcode == "fusion" else {}
        scope, work = inside or around, Counter[str]()
        done = [each for each in inside.values() if each.opcode not in FREE] or [x]
        for each in done:
            work += work_of(each, [scope[name] for name in each.operands if name in scope])
        opcodes = {each.opcode for each in done}
        plain = "copy" if opcodes <= _MOVING else "elementwise"
        kind = next((kind for opcode, kind in _KINDS.items() if opcode in opcodes), plain)
        kind = "generated" if TARGET_PREFIX in x.attributes else kind
        read = [around[name].size for name in x.operands if name in around]
        # A row of an array is all that is read or written of it.
        is_row = any(opcode.startswith("dynamic") for opcode in opcodes)
        work["written"] = min(x.size, work["updated"] or x.size)
        work["read"] = sum(min(n, work["written"]) if is_row else n for n in read)
        work["by a library"] = work["read"] * ("kCustom" in x.attributes)
        work["threaded"] = int("outer_dimension_partitions" in x.attributes)
        size = work["written"] if is_row else max([x.size, *read])
        return Kernel(x.name, kind, size, runs, work)


def work_of(x: Instruction, operands: list[Instruction]) -> Counter[str]:
    if x.opcode == "dot":
        axes = re.findall(r"\d+", x.attribute(r"lhs_contracting_dims=\{([\d,]*)") or "")
        terms = math.prod(operands[0].shape[int(k)] for k in axes)
        return Counter({f"products {x.dtype}": x.size * terms})
    if x.opcode == "convolution":
        features = operands[1].shape[(x.attribute(r"dim_labels=\w+_(\w+)") or "o").index("o")]
        return Counter({f"products {x.dtype}": x.size * operands[1].size // max(features, 1)})
    if x.opcode == "dynamic-update-slice":
        return Counter(updated=operands[1].size)
    is_sum = x.opcode.startswith("reduce") and operands
    widest = operands[0] if is_sum else x
    kind = "summed" if is_sum else "costly" if x.opcode in _COSTLY else "cheap"
    kind = "transposed" if x.opcode in ("transpose", "copy") else kind
    is_short = next((n for n in widest.shape[::-1] if n > 1), 1) < 8 < widest.size
    if x.opcode in _MOVING and kind != "transposed":
        return Counter(moved=x.size)
    return Counter({kind: widest.size, "in short rows": widest.size * is_short})


def summary(hlo: str) -> dict[str, float]:
    """The work of a whole call, by its kind; and the kernels that are started, by theirs."""
    total = Counter[str]()
    for kernel in Module(hlo).kernels():
        total.update({name: n * kernel.runs for name, n in kernel.work.items()})
        total.update(
            {"launches": kernel.runs, f"launches {kernel.kind}": kernel.runs, "kernels": 1}
        )
        total[f"size {kernel.kind}"] += kernel.size * kernel.runs
    total["loops"], total["small loops"] = hlo.count(" while("), hlo.count("xla_cpu_small_call")
    return dict(+total)
