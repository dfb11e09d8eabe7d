"""The code of a `dft`: Stockham's form of the FFT, which needs no reordering pass.

Each stage reads one pair of buffers in order, and writes another. The stages are a subroutine, so
a loop with many transforms of one shape has their code once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.indices import ZERO, Index, Position, bounded
from workbench.compiler.backends.kernel.ir import Block, DType, Node
from workbench.compiler.backends.kernel.memory import prune
from workbench.compiler.backends.kernel.nests import Nest, probed
from workbench.compiler.backends.kernel.transposing import transposed
from workbench.compiler.backends.kernel.views import Buffer, ViewBuilder
from workbench.compiler.ir.nodes import Op, Type

#: A butterfly of a prime radix grows as its square, and a larger one spills the registers.
_RADICES = 8, 4, 2, 3, 5, 7, 11, 13


def radices(n: int) -> list[int] | None:
    """The factors of n, one for each stage; or None if one is too large."""
    found = []
    for radix in _RADICES:
        while n % radix == 0 and (radix != 8 or n % 32 != 16):
            found.append(radix)
            n //= radix
    return (found or [1]) if n == 1 else None


def _roots(k: Any, n: int) -> Any:
    """exp(-2πik/n). The angle is reduced exactly, so that each is right to the last digit or so."""
    quarter = (8 * k + n) // (2 * n)
    return np.array([1, -1j, -1, 1j])[quarter % 4] * np.exp(
        -0.5j * np.pi * (4 * k - quarter * n) / n
    )


class _Complex(NamedTuple):
    """Its imaginary part is None if that is known to be zero."""

    real: Node
    imag: Node | None

    def plus(self, other: "_Complex", real: Any = 1, imag: Any = 0) -> "_Complex":
        """self + other * (real + i imag)."""
        total = _sum(self.real, (other.real, real), (other.imag, -imag))
        assert total is not None
        return _Complex(total, _sum(self.imag, (other.imag, real), (other.real, imag)))

    def times(self, real: Node, imag: Node) -> "_Complex":
        if self.imag is None:
            return _Complex(self.real * real, self.real * imag)
        return _Complex(
            (-self.imag).fma(imag, self.real * real), self.imag.fma(real, self.real * imag)
        )


def _sum(total: Node | None, *terms: tuple[Node | None, float]) -> Node | None:
    for x, factor in terms:
        if x is None or factor == 0:
            continue
        if total is None:
            total = -x if factor == -1 else x * factor
        else:
            total = (
                total + x if factor == 1 else total - x if factor == -1 else x.fma(factor, total)
            )
    return total


def _butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """The transform of a few vectors: a power of two of them, or a prime number."""
    n = len(x)
    roots = [(float(w.real), sign * float(w.imag)) for w in _roots(np.arange(n), n)]
    if n % 2 == 0:
        halves = list(zip(_butterfly(x[::2], sign), _butterfly(x[1::2], sign), strict=True))
        return [halves[k % (n // 2)][0].plus(halves[k % (n // 2)][1], *roots[k]) for k in range(n)]
    pairs = range(1, (n + 1) // 2)
    sums, gaps = ({k: x[k].plus(x[n - k], way) for k in pairs} for way in (1, -1))
    found = {0: reduce(_Complex.plus, sums.values(), x[0])}
    for j in pairs:
        even = reduce(lambda own, k: own.plus(sums[k], roots[j * k % n][0]), pairs, x[0])
        real, imag = (
            _sum(None, *((gaps[k][part], roots[j * k % n][1]) for k in pairs)) for part in (0, 1)
        )
        assert real is not None
        found[j], found[n - j] = (even.plus(_Complex(real, imag), 0, way) for way in (1, -1))
    return [found[j] for j in range(n)]


def _in_vectors(b: ViewBuilder, n: int, lanes: int, body: Callable[[Index], None]) -> None:
    """The last vector is moved back to fit. A stage may store the same numbers twice."""

    def each(counter: Node, _: list[Node]) -> list[Node]:
        first = Index.of(counter) * lanes
        body(bounded(first.node(b), n - lanes + 1) if n % lanes else first)
        return []

    body(ZERO) if n == lanes else b.loop(-(-n // lanes), [], each)


@dataclass(frozen=True)
class _Transform:
    """Along the middle axis of dense arrays of the shape (outer, length, inner)."""

    outer: int
    length: int
    inner: int
    dtype: DType
    #: That of the roots' imaginary parts, against the forward transform's.
    sign: int
    #: How many parts it is given, and how many it gives.
    given: int
    parts: int
    width: int

    @property
    def slab(self) -> Type:
        return Type((self.length * self.inner,), self.dtype)

    @property
    def spares(self) -> int:
        """The buffers between its stages."""
        return 2 * min(len(radices(self.length) or ()) - 1, 2)

    def _stage(
        self, source: Sequence[Buffer], target: Sequence[Buffer], done: int, radix: int
    ) -> None:
        """y[p, j, q] = w ** (p j) * DFT(x[:, p, q])[j], for a root w of the length that is left."""
        b, run, count = source[0].b, done * self.inner, self.length // done // radix
        # Where runs of q are short, a vector holds those of several p.
        rows, lanes = min(max(self.width // run, 1), count), min(run, self.width)
        offsets = Index.static(range(rows * lanes))
        places = np.repeat(np.arange(count), lanes if rows > 1 else 1)
        roots = _roots(np.arange(1, radix)[:, None] * places, count * radix)
        data = np.array([roots.real, self.sign * roots.imag], self.dtype)
        strides = roots.size, places.size, 1
        table = Buffer(b, Type(data.shape, self.dtype), b.table(data), strides)

        def butterflies(p: Index, q: Index) -> None:
            first, place = p * run + q + offsets, p * lanes + offsets if rows > 1 else p
            read = ([x.at((first + k * count * run,)) for x in source] for k in range(radix))
            results = _butterfly([_Complex(x[0], x[1] if x[1:] else None) for x in read], self.sign)
            for j in range(1, radix if count > 1 else 0):
                root = (table.at((ZERO + part, ZERO + (j - 1), place)) for part in (0, 1))
                results[j] = results[j].times(*root)
            for part, buffer in enumerate(target):
                zero = b.constant(0, self.dtype)
                values = [b.splat(x[part] or zero, rows * lanes) for x in results]
                for offset, value in self._stores(values, rows, run):
                    start = p * (radix * run) + q + offset
                    buffer.put((start + Index.static(range(value.lanes)),), value)

        _in_vectors(
            b, count, rows, lambda p: _in_vectors(b, run, lanes, lambda q: butterflies(p, q))
        )

    def _stores(self, values: list[Node], rows: int, run: int) -> list[tuple[int, Node]]:
        """The results of butterflies, each with its offset. Those of several p are interleaved."""
        b, width, radix = values[0].builder, self.width, len(values)
        if rows == 1:
            return [(j * run, x) for j, x in enumerate(values)]
        if rows == width and radix % width == 0:
            squares = (
                (j, transposed(values[j : j + width], width)) for j in range(0, radix, width)
            )
            return [(p * radix + j, x) for j, square in squares for p, x in enumerate(square)]
        lanes = [(x, p * run + q) for p in range(rows) for x in values for q in range(run)]
        return [(k, b.assemble(lanes[k : k + width])) for k in range(0, len(lanes), width)]

    def code(self) -> Block:
        """Its arguments are the parts that it is given, those that it gives, and the spares."""
        b, size, factors = ViewBuilder(), self.slab.size, radices(self.length) or []
        ends = self.given + self.parts
        buffers = [Buffer(b, self.slab, b.argument(k), (1,)) for k in range(ends + self.spares)]

        def slab(counter: Node, _: list[Node]) -> list[Node]:
            own = [x.part(self.slab, [Index.of(counter) * size]) for x in buffers[:ends]]
            source = own[: self.given]
            for k, radix in enumerate(factors):
                is_last = k == len(factors) - 1
                target = own[self.given :] if is_last else buffers[ends + k % 2 * 2 :][:2]
                self._stage(source, target, math.prod(factors[:k]), radix)
                source = [x.sealed() for x in target]
            return []

        b.loop(self.outer, [], slab)
        prune(b.root)
        return b.root


_code = cache(_Transform.code)


def dft(arrays: Arrays, op: Op) -> Buffer:
    """The axes lie in memory as the operands' do, so that lanes of a batch stay lanes."""
    b, x, layout = arrays.b, op.args[0], arrays.layout(op.args[0])
    order, axis = layout.order, op.params["axis"]
    strides = tuple(
        math.prod(x.shape[j] for j in order[order.index(k) + 1 :]) for k in range(len(order))
    )
    length, inner, parts = x.shape[axis], strides[axis], op.params["parts"]
    sign, outer = -1 if op.params["is_inverse"] else 1, x.size // (length * inner)
    width = arrays.schedule.width
    transform = _Transform(outer, length, inner, x.dtype, sign, len(op.args), parts, width)
    views = [arrays[own] for own in op.args]
    given = [b.buffer(x.type, strides) for _ in views]

    def gather(position: Position) -> None:
        for buffer, value in zip(given, [view.at(position) for view in views], strict=True):
            buffer.put(position, value)

    # Beside the transform it takes little time, so it is not worth unrolling.
    probe = probed(b, layout, *(own.at for own in views))
    Nest(b, arrays.schedule, layout, probe, tiles={}).run(gather)
    result = b.buffer(op.result.type, (x.size, *strides))
    halves = [result.address((ZERO + k, *[ZERO] * len(order))) for k in range(parts)]
    spares = [b.allocate(transform.slab.nbytes) for _ in range(transform.spares)]
    b.call(_code(transform), [*(own.pointer for own in given), *halves, *spares])
    return result.sealed()
