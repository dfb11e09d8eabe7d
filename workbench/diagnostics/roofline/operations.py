"""The least floating-point arithmetic that one operation needs."""

import math
from collections.abc import Callable, Mapping
from enum import Enum

import numpy as np

from workbench.compiler.ir.builder import unbroadcast
from workbench.compiler.ir.nodes import Op, Opaque, kind_of
from workbench.compiler.ir.ops.arithmetic import halves_of
from workbench.compiler.ir.table import Cost, definition, likeness


class Unit(Enum):
    ADDITION = "addition"
    MULTIPLICATION = "multiplication"
    #: A square root is one too.
    DIVISION = "division"
    #: An elementary function, which takes at least as long as an exponential.
    FUNCTION = "function"


ADDITION, MULTIPLICATION, DIVISION, FUNCTION = Unit
Counts = Mapping[Unit, float]

#: The unit of each elementwise operation that is cheap and still needs the floating-point units.
_CHEAP = dict.fromkeys(("add", "sub", "max", "min"), ADDITION) | {"mul": MULTIPLICATION}
#: A reciprocal square root may be an estimate and one step of Newton's method.
_PER_RSQRT = 3


def precision_of(op: Op) -> int | None:
    """The bytes of the real numbers that it computes, if they are float32 or float64."""
    dtype = op.results[0].dtype if op.results else None
    is_measured = isinstance(dtype, np.dtype) and dtype.char in "fdFD"
    return np.finfo(dtype).dtype.itemsize if is_measured else None


def counts_of(op: Op) -> Counts | None:
    """For the whole of its result. None if it may do much arithmetic that is not known."""
    entry = likeness(op)
    if precision_of(op) is None:
        is_narrow = op.results and op.results[0].type.has_tangent
        is_unknown = entry.cost >= Cost.MULTIPLY_ADD or (is_narrow and entry.elementwise)
        return None if is_unknown and not _is_plumbing(op) else {}
    if rule := _RULES.get(kind_of(op)):
        return rule(op)
    size = op.results[0].size
    if entry.combines in _CHEAP:
        return {_CHEAP[entry.combines]: max(unbroadcast(op.args[0]).size - size, 0)}
    if entry.cost is Cost.TRANSCENDENTAL:
        return {FUNCTION: size}
    if entry.kind in _CHEAP:
        return {_CHEAP[entry.kind]: size * _parts(op) ** (1 + (entry.kind == "mul"))}
    return None if entry.cost is Cost.LIBRARY and not _is_plumbing(op) else {}


def _is_plumbing(op: Op) -> bool:
    """Whether it works on bits or keys, or only reports an error."""
    is_cheap = definition(op).is_arithmetic
    return is_cheap or not any(x.type.has_tangent for x in op.args)


def _parts(op: Op) -> int:
    return 2 if op.results[0].dtype.kind == "c" else 1


def _multiply_adds(op: Op, terms: float) -> Counts:
    """The first term of each sum needs no addition."""
    terms *= _parts(op) ** 2
    return {MULTIPLICATION: terms, ADDITION: max(terms - _parts(op) * op.results[0].size, 0)}


def _product(op: Op) -> Counts:
    (summed, _), _ = op.params.get("dims") or op.params["dimension_numbers"]
    return _multiply_adds(op, op.result.size * math.prod(op.args[0].shape[k] for k in summed))


def _convolution(op: Op) -> Counts:
    """Taps that fall on padding, or between the elements of a dilated input, are left out."""
    (image, kernel), params = op.args, op.params
    image_axes, kernel_axes, result_axes = (spec[2:] for spec in params["dimension_numbers"])
    terms = definition(op).units(op)
    for k, (low, _) in enumerate(params["padding"] if terms else ()):
        starts = np.arange(op.result.shape[result_axes[k]]) * params["window_strides"][k] - low
        taps = starts[:, None] + np.arange(kernel.shape[kernel_axes[k]]) * params["rhs_dilation"][k]
        index, offset = np.divmod(taps, params["lhs_dilation"][k])
        terms *= float(np.mean((offset == 0) & (index >= 0) & (index < image.shape[image_axes[k]])))
    return _multiply_adds(op, terms)


def _elimination(share: float) -> Callable[[Op], Counts]:
    """The table has n / 2 multiply-adds for each element of the result, as a solve needs."""

    def counts(op: Op) -> Counts:
        shape = op.args[0].shape
        return _multiply_adds(op, share * definition(op).units(op) * min(shape[-2:]) / shape[-1])

    return counts


def _fourier(op: Op) -> Counts:
    """A butterfly has two complex additions. A real transform is one of half the length."""
    points = math.prod(op.params["fft_lengths"])
    reals = min(x.size * (2 if x.dtype.kind == "c" else 1) for x in (*op.args, op.result))
    return {ADDITION: reals * max(math.log2(max(points, 1)) - 1, 0)}


def _quotient(op: Op) -> Counts:
    """One reciprocal serves every element that has the same divisor."""
    divisor = unbroadcast(op.args[1])
    divisions = 0 if divisor.is_const else divisor.size
    return {DIVISION: divisions, MULTIPLICATION: op.result.size - divisions}


def _whole_power(op: Op, exponent: int) -> Counts:
    squarings = max(abs(exponent).bit_length() - 1, 0)
    return {MULTIPLICATION: squarings * op.result.size, DIVISION: op.result.size * (exponent < 0)}


def _power(op: Op) -> Counts:
    halves = 0 if isinstance(op, Opaque) else halves_of(op)
    return {FUNCTION: op.result.size} if halves is None else _whole_power(op, abs(halves) // 2)


def _cumulative(unit: Unit) -> Callable[[Op], Counts]:
    return lambda op: {unit: op.result.size * (1 - 1 / max(op.result.shape[op.params["axis"]], 1))}


_RULES: dict[str, Callable[[Op], Counts]] = {
    "dot": _product,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "cholesky": _elimination(1 / 3),
    "lu": _elimination(2 / 3),
    "triangular_solve": _elimination(1),
    "fft": _fourier,
    "div": _quotient,
    "sqrt": lambda op: {DIVISION: op.result.size},
    "rsqrt": lambda op: {MULTIPLICATION: _PER_RSQRT * op.result.size},
    "pow": _power,
    "integer_pow": lambda op: _whole_power(op, op.params["y"]),
    "cumsum": _cumulative(ADDITION),
    "cumprod": _cumulative(MULTIPLICATION),
    "scatter-add": lambda op: {ADDITION: op.args[2].size},
}
