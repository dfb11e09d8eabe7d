"""The form of a convolution. A library's is slow with few channels, and with many groups."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.nodes import Op, Opaque, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite import Context, Decision, Pass

CONV_FORM: Decision[str] = Decision(
    "conv_form",
    "value",
    ("library", "patches", "written out"),
    "A library call, a product with its patches, or plain arithmetic, which suits few channels.",
    "layout",
    6,
)
CONVOLUTION = rule("convolution", "form of a convolution", "(x ⋆ k)[i] = Σ[j] x[i + j]·k[j]")

_MOST_SHIFTS, _MOST_TERMS, _LARGEST_PATCHES = 49, 100, 2**25
#: A sum that is written out has this many chains, so that an addition need not wait for the last.
_CHAINS = 4
_VECTOR = 8


class _Convolution:
    """Of its window and its output, it goes through the one with fewer positions.

    That is the output for the gradient of a kernel, whose window is as large as the image.
    """

    def __init__(self, op: Op) -> None:
        self.params, self.specs = op.params, op.params["dimension_numbers"]
        (x, kernel), (_, right, out) = op.args, self.specs
        self.window = [kernel.shape[k] for k in right[2:]]
        self.output = [op.result.shape[k] for k in out[2:]]
        self.groups = self.params["feature_group_count"] * self.params["batch_group_count"]
        self.channels, self.features = kernel.shape[right[1]], kernel.shape[right[0]] // self.groups
        self.batch = op.result.shape[out[0]]
        self.by_window = math.prod(self.window) <= math.prod(self.output)
        self.shifts = min(math.prod(self.window), math.prod(self.output))
        self.patches = self.shifts * x.size

    def forms(self) -> dict[str, Callable[[Array, Array], Array]]:
        terms = self.channels if self.by_window else self.batch * self.features
        legal = {
            "patches": (self.by_patches, self.patches <= _LARGEST_PATCHES),
            "written out": (self.written_out, self.shifts * terms <= _MOST_TERMS),
        }
        return {
            name: x for name, (x, fits) in legal.items() if fits and self.shifts <= _MOST_SHIFTS
        }

    def _operands(self, x: Array, kernel: Array) -> tuple[list[Array], Array]:
        """Each shift of x as [batch, group, channel, ...]; and [group, feature, channel, ...]."""
        x, kernel = x.transpose(self.specs.lhs_spec), kernel.transpose(self.specs.rhs_spec)
        if self.params["batch_group_count"] > 1:
            x = x.reshape(self.groups, self.batch, *x.shape[1:]).swapaxes(0, 1)
        else:
            x = x.reshape(self.batch, self.groups, self.channels, *x.shape[2:])
        spans = zip(self.params["padding"], self.params["lhs_dilation"], strict=True)
        padding = [(0, 0, 0)] * 3 + [(low, high, gap - 1) for (low, high), gap in spans]
        x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), padding))
        along = (
            (self.window, self.params["rhs_dilation"]),
            (self.output, self.params["window_strides"]),
        )
        (few, jumps), (many, steps) = along if self.by_window else along[::-1]

        def shifted(position: Sequence[int]) -> Array:
            starts = [k * jump for k, jump in zip(position, jumps, strict=True)]
            ends = [k + (n - 1) * step + 1 for k, n, step in zip(starts, many, steps, strict=True)]
            return lax.slice(x, [0, 0, 0, *starts], [*x.shape[:3], *ends], [1, 1, 1, *steps])

        kernel = kernel.reshape(self.groups, self.features, self.channels, *self.window)
        return list(map(shifted, itertools.product(*map(range, few)))), kernel

    def _result(self, y: Array) -> Array:
        """From [batch, feature, ...], in which the features may be by group."""
        y, spec = y.reshape(self.batch, -1, *self.output), self.specs.out_spec
        return y.transpose([spec.index(k) for k in range(len(spec))])

    def by_patches(self, x: Array, kernel: Array) -> Array:
        shifts, kernel = self._operands(x, kernel)
        patches = jnp.stack(shifts).reshape(len(shifts), *shifts[0].shape[:3], -1)
        formula = "sbgcn,gfcs->bgfn" if self.by_window else "sbgcn,gfcn->bgfs"
        flat = kernel.reshape(*kernel.shape[:3], -1)
        return self._result(jnp.einsum(formula, patches, flat, precision=self.params["precision"]))

    def written_out(self, x: Array, kernel: Array) -> Array:
        shifts, kernel = self._operands(x, kernel)
        if not self.by_window:
            axes = tuple(range(3, kernel.ndim + 1))
            sums = [jnp.sum(x[:, :, None] * kernel[None], axes) for x in shifts]
            return self._result(jnp.stack(sums, -1))
        count, rank = self.groups * self.features, 2 + len(self.output)
        # XLA would transpose it only in name, were it not stored as a vector.
        flat = lax.optimization_barrier(kernel.reshape(count, self.channels, -1).T.ravel())
        flat = flat.reshape(-1, self.channels, count)
        # Vectors run along the last axis. The library's own order has the features there too.
        order = [0, *range(2, rank), 1] if count >= _VECTOR else list(range(rank))

        def term(x: Array, weights: Array) -> Array:
            x = x if 1 in (self.groups, self.features) else jnp.repeat(x, self.features, 1)
            return x.transpose(order) * weights.reshape([-1 if k == 1 else 1 for k in order])

        terms = [
            term(x[:, :, c], flat[k, c]) for k, x in enumerate(shifts) for c in range(self.channels)
        ]
        chains = (reduce(lax.add, terms[k::_CHAINS]) for k in range(min(_CHAINS, len(terms))))
        # LLVM gives up on vectors if a function such as tanh joins so long a sum.
        total = lax.optimization_barrier(reduce(lax.add, chains))
        return self._result(total.transpose(np.argsort(order)))


def _is_convolution(op: Op) -> bool:
    values = (*op.args, *op.results)
    is_one = isinstance(op, Opaque) and op.primitive == "conv_general_dilated"
    return is_one and all(x.type.is_float and x.size and x.dtype == op.result.dtype for x in values)


def _reformed(context: Context, total: float, b: Builder, op: Op) -> Sequence[Value] | None:
    if not _is_convolution(op) or not (forms := (own := _Convolution(op)).forms()):
        return None
    traits: Any = {x: getattr(own, x) for x in "channels features groups shifts by_window".split()}
    choice = context.decide(
        CONV_FORM,
        site := fingerprint("convolution", [op]),
        "library",
        choices=["library", *forms],
        weight=(estimate.work([op], context.target) / total) ** 0.5,
        at=op,
        traits=traits,
    )
    if choice not in forms:
        return None
    context.rewrote(CONVOLUTION, op, "a call of a library", choice, site=site)
    return trace_into(b, lambda x, kernel: [forms[choice](x, kernel)], op.args)


def _run(region: Region, context: Context) -> Region | None:
    if not (found := list(filter(_is_convolution, region.walk()))):
        return None
    return if_rewritten(region, partial(_reformed, context, estimate.work(found, context.target)))


CONVOLUTIONS = Pass(
    "convolutions", "Picks the form of each convolution.", _run, (CONV_FORM,), is_phi_calculus=False
)
