"""Fourier transforms, in terms of one operation that only kernels have: `dft`, along one axis.

It takes the real part of an array, and the imaginary part if there is one. Its result has a new
first axis, for the real part of the transform and, if that is asked for, the imaginary part.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from workbench.compiler.analysis.batches import Batches
from workbench.compiler.backends.kernel.butterflies import radices
from workbench.compiler.ir.dataflow import inputs_of
from workbench.compiler.ir.nodes import Loop, Op, Region, kind_of

#: The library shares more than this among threads, and makes fewer passes over it.
_LARGEST_BYTES = 2**19

_dft_p = Primitive("dft")
_dft_p.def_abstract_eval(lambda x, *_, parts, **__: ShapedArray((parts, *x.shape), x.dtype))


def why_not(op: Op) -> str | None:
    """Why an `fft` is left to XLA's library."""
    lengths, itemsize = op.params["fft_lengths"], np.finfo(op.result.dtype).dtype.itemsize
    if awkward := [n for n in lengths if radices(n) is None]:
        return f"has an FFT of length {awkward[0]:,}, which has a large prime factor"
    is_large = 2 * itemsize * math.prod(lengths) > _LARGEST_BYTES
    return "has a large FFT, which XLA's library does better" if is_large else None


def has_many_rows(loop: Loop, decomposed: Callable[[Region], Region]) -> bool:
    """Whether it transforms a large array, which no batch cuts into chunks that fit the cache."""
    ffts = (op for op in loop.body.walk() if kind_of(op) == "fft")
    sizes = (
        max(x.type.nbytes * (1 + x.type.is_plain) for x in (*op.args, op.result)) for op in ffts
    )
    if (largest := max(sizes, default=0)) <= _LARGEST_BYTES:
        return False
    ops = decomposed(Region(inputs_of([loop]), [loop], loop.results)).ops
    batches = (Batches([op]).around(op) for op in ops if isinstance(op, Loop))
    return largest > _LARGEST_BYTES * max((x.size for x in batches if x), default=1)


def _along(x: Sequence[Array], axis: int, *, is_inverse: bool, parts: int = 2) -> list[Array]:
    both = _dft_p.bind(*x, axis=axis, is_inverse=is_inverse, parts=parts)
    return [lax.index_in_dim(both, k, keepdims=False) for k in range(parts)]


def transform(op: Op) -> Callable[[Any], list[Any]]:
    """An `fft` as a function of a real array, or of the two parts of a complex one."""
    kind, lengths = op.params["fft_type"], op.params["fft_lengths"]
    *others, last = range(len(op.result.shape))[-len(lengths) :]
    n, is_inverse = lengths[-1], kind in (lax.FftType.IFFT, lax.FftType.IRFFT)

    def along(x: Sequence[Array], axes: Sequence[int]) -> tuple[Array, ...]:
        for axis in axes:
            x = _along(x, axis, is_inverse=is_inverse)
        return tuple(x)

    def of_complex(x: Sequence[Array]) -> list[Any]:
        # Scaling comes last, as in the library, so that small numbers do not underflow sooner.
        scale = 1 / math.prod(lengths) if is_inverse else 1
        return [tuple(scale * part for part in along(x, [*others, last]))]

    def of_real(x: Array) -> list[Any]:
        half = [lax.slice_in_dim(part, 0, n // 2 + 1, axis=last) for part in along([x], [last])]
        return [along(half, others)]

    def to_real(x: Sequence[Array]) -> list[Any]:
        """A term and its conjugate add up to twice the term's real part."""
        real, imaginary = along(x, others)
        k = np.arange(n // 2 + 1).reshape([1] * last + [-1])
        is_paired = (k > 0) & (2 * k < n)
        weights = (1 + is_paired).astype(real.dtype)
        half = real * weights, jnp.where(is_paired, imaginary, 0) * weights
        widths = [(0, 0, 0)] * last + [(0, n - k.size, 0)]
        whole = [lax.pad(part, np.zeros((), real.dtype), widths) for part in half]
        return [_along(whole, last, is_inverse=True, parts=1)[0] * (1 / math.prod(lengths))]

    if kind == lax.FftType.RFFT:
        return of_real
    return to_real if kind == lax.FftType.IRFFT else of_complex
