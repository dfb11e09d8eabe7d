"""What a kernel can hold, and a region rewritten in terms of the operations that it emits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.compiler.backends.kernel import canonical, fourier, pairs
from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC
from workbench.compiler.backends.kernel.decompositions import DECOMPOSITIONS, without_empties
from workbench.compiler.backends.kernel.elements import MOVEMENTS
from workbench.compiler.backends.kernel.sigmoids import with_shared_exponentials
from workbench.compiler.backends.kernel.weighted_sums import with_weighted_sums
from workbench.compiler.frontend.jaxprs import capture_values
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, foldable
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Branch, Loop, Op, Opaque, Region, Value, kind_of
from workbench.compiler.ir.ops.kept import CHECKPOINTS, SCATTERS
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import TABLE, definition, is_native

#: Elementwise primitives that the table does not read.
_PRIMITIVES = {kind for kind in ARITHMETIC if kind not in TABLE or not TABLE[kind].infer}
_PRIMITIVES |= {"threefry2x32", "gather", "pad", "dft", "patches", *SCATTERS}
#: Beside the movements, these operations of the table do the same to each half of a pair.
_ON_EACH_HALF = frozenset({"add", "barrier", "neg", "select", "stop_gradient", "sub", "update"})
_ON_ARRAYS = frozenset({"any_member", "dot", "update"})
#: A library packs a product's operands, which pays once two of its three matrices are this large.
_LARGE_MATRIX = 2**20
#: A loop is unrolled if that gives up to this many operations; and a scatter of so many windows.
_MOST_UNROLLED, _MOST_WINDOWS = 48, 4


def _has_empties(op: Op) -> bool:
    return not all(x.size for x in (*op.args, *op.results))


def _decomposition(op: Opaque) -> Callable[..., Sequence[Any]] | None:
    if _has_empties(op) and op.primitive not in CHECKPOINTS:
        return without_empties(op)
    if op.primitive == "fft":
        return fourier.transform(op)
    if pairs.has_pairs(op) and op.primitive not in CHECKPOINTS:
        return pairs.on_pairs(op)
    rule = DECOMPOSITIONS.get(op.primitive)
    return rule and rule(op)


def _is_emitted(op: Op) -> bool:
    if not isinstance(op, Opaque):
        if pairs.has_pairs(op):
            return op.kind in MOVEMENTS or op.kind in _ON_EACH_HALF
        is_known = op.kind in ARITHMETIC or op.kind in MOVEMENTS or op.kind in _ON_ARRAYS
        return is_known or bool(definition(op).combines)
    if op.primitive == "bitcast_convert_type" and op.args[0].shape != op.result.shape:
        return False
    is_applied = op.primitive == "scatter" and op.params["update_jaxpr"] is not None
    return op.primitive in _PRIMITIVES and not (
        is_applied or pairs.has_pairs(op) or _has_empties(op)
    )


def is_for_xla_too(op: Op) -> bool:
    """Whether an operation of a decomposed region can be emitted as JAX's code.

    A gather or scatter may have been given other parameters than its `apply` has.
    """
    is_own = kind_of(op) in ("dft", "patches", "gather", *SCATTERS)
    return not op.regions and not is_own


def _is_large_product(dot: Op) -> bool:
    stacked = math.prod(dot.args[0].shape[k] for k in dot.params["dims"][1][0])
    least, middle, _ = sorted(x.type.nbytes / stacked for x in (*dot.args, dot.result))
    return bool(middle > _LARGE_MATRIX and least > _LARGE_MATRIX / 64)


def own_obstacle(op: Op) -> str | None:
    """Why no kernel can hold this operation, whatever is inside it."""
    if isinstance(op, Opaque) and op.effects:
        return f"has effects ({spoken(op)})"
    for x in (*op.args, *op.results):
        if not (x.type.is_plain or pairs.is_pair(x.type)):
            return f"computes with {x.dtype or 'a mutable array'}"
    if isinstance(op, Loop | Branch):
        return None
    if op.kind == "dot" and _is_large_product(op):
        return "has a large matrix product, which XLA's library does better"
    if kind_of(op) == "fft" and not _has_empties(op):
        return fourier.why_not(op)
    if _is_emitted(op) or (isinstance(op, Opaque) and _decomposition(op)):
        return None
    return f"calls {spoken(op)}, which kernels do not have"


def obstacle(op: Op) -> tuple[Op, str] | None:
    """The first operation at any depth that no kernel can hold, and why."""
    for inner in Region([], [op], []).walk():
        if why := own_obstacle(inner):
            return inner, why
        if isinstance(inner, Opaque) and inner.primitive in CHECKPOINTS:
            body = _traced(inner, _decomposition(inner))
            if found := next(filter(None, map(obstacle, body.ops)), None):
                return inner, found[1]
    return None


def decomposed(region: Region) -> Region:
    """A copy, in which each complex or key array is two: among the parameters and results too."""
    region = pruned(_Decomposer().region(Builder(), region))
    return with_weighted_sums(with_shared_exponentials(region))


def _traced(op: Opaque, function: Any) -> Region:
    """Kernels have every dtype, whether or not the program has turned on 64-bit ones."""
    is_whole = op.primitive in CHECKPOINTS or _has_empties(op)
    types = [[x.type] if is_whole else pairs.part_types(x.type) for x in op.args]
    shapes = [tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in own) for own in types]
    x64 = jax.enable_x64.value if is_whole else True
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        jaxpr = jax.make_jaxpr(function)(*(own if len(own) > 1 else own[0] for own in shapes))
        return capture_values(compat.expanded(jaxpr), "cpu")


def _is_indexed(op: Opaque) -> bool:
    return op.primitive == "gather" or op.primitive in SCATTERS


def _has_few_static_windows(op: Opaque) -> bool:
    """Such a gather or scatter is slices and updates, which leave a small array in registers."""
    indices = op.args[1] if _is_indexed(op) else None
    return bool(indices and foldable(indices) and math.prod(indices.shape[:-1]) <= _MOST_WINDOWS)


class _Decomposer:
    def __init__(self) -> None:
        self._env: dict[Value, list[Value]] = {}
        self._traces: dict[Any, Region] = {}

    def _parts(self, values: Sequence[Value]) -> list[Value]:
        return [part for x in values for part in self._parts_of(x)]

    def _parts_of(self, x: Value) -> list[Value]:
        if x not in self._env and (pairs.is_pair(x.type) or not x.size):
            with compat.outside_any_trace():
                # JAX would compile a program to take a complex constant apart.
                is_complex = getattr(x.dtype, "kind", "") == "c"
                data = np.asarray(x.const, x.dtype) if is_complex else x.const
                parts = pairs.taken_apart(data, x.type)
                self._env[x] = [constant(np.array(own)) for own in parts]
        return self._env.get(x, [x])

    def _bind(self, values: Sequence[Value], parts: Sequence[Value]) -> None:
        rest = iter(parts)
        self._env |= {x: [next(rest) for _ in pairs.part_types(x.type)] for x in values}

    def _fresh(self, values: Sequence[Value]) -> list[Value]:
        parts = [Value(type, name=x.name) for x in values for type in pairs.part_types(x.type)]
        self._bind(values, parts)
        return parts

    def region(self, b: Builder, region: Region) -> Region:
        params = self._fresh(region.params)
        return b.finish(params, self._inlined(b, region, params))

    def _inlined(self, b: Builder, region: Region, args: Sequence[Value]) -> list[Value]:
        self._bind(region.params, args)
        outer = b.source
        for op in region.ops:
            b.source = op.source or outer
            self._bind(op.results, self._op(b, op, self._parts(op.args)))
        b.source = outer
        return self._parts(region.results)

    def _op(self, b: Builder, op: Op, args: list[Value]) -> Sequence[Value]:
        if not any(x.size for x in op.results):
            return []
        if isinstance(op, Loop):
            return self._loop(b, op, args)
        if isinstance(op, Branch):
            arms = [self.region(b.nested(), arm) for arm in op.regions]
            return b.append(replace(op, args=args, regions=arms, results=self._fresh(op.results)))
        if op.kind in ("barrier", "stop_gradient"):
            return args
        if kind_of(op) == "pad" and not np.any(op.params["padding_config"]):
            return self._parts_of(op.args[0])
        if is_native(op) and pairs.has_pairs(op):
            halves = ([self._parts_of(x)[k] for x in op.args] for k in (0, -1))
            return [b.emit(op.kind, *half, **op.params) for half in halves]
        if is_native(op):
            return [canonical.short_reduction(b, op, args) or b.emit(op.kind, *args, **op.params)]
        assert isinstance(op, Opaque)
        if _is_emitted(op):
            op = replace(op, args=args, results=[x.fresh() for x in op.results])
            unrolled = definition(op).decomposition if _has_few_static_windows(op) else None
            if not (function := unrolled and unrolled(op)):
                op = canonical.with_batch_axes(b, op) if _is_indexed(op) else op
                return [short] if (short := canonical.short_scatter(b, op)) else b.append(op)
        elif not (function := _decomposition(op)):
            raise NotImplementedError(f"it {own_obstacle(op)}")
        if op.primitive in CHECKPOINTS:
            # What is to be computed again must not be merged with what it repeats.
            args = [b.emit("barrier", x) for x in args]
        key = op.identity, *(x.type for x in op.args)
        self._traces[key] = self._traces.get(key) or _traced(op, function)
        return self._inlined(b, self._traces[key], args)

    def _loop(self, b: Builder, loop: Loop, args: list[Value]) -> list[Value]:
        """A variable that never changes is replaced by its first value."""
        carried = len(self._parts(loop.args[: loop.carried]))
        if (
            loop.length is not None
            and loop.length * sum(1 for _ in loop.body.walk()) <= _MOST_UNROLLED
        ):
            return self._unrolled(b, loop, args[:carried], args[carried:])
        params, inner = self._fresh(loop.body.params), b.nested()
        fixed = {x for c in loop.carries if c.next is c.entry for x in self._env[c.entry]}
        fixed -= set(params[: loop.length is None])
        given = [arg if x in fixed else x for x, arg in zip(params, args, strict=True)]
        results = self._inlined(inner, loop.body, given)
        body, exits = inner.finish(params, results), self._fresh(loop.results)
        b.append(replace(loop, args=args, regions=[body], results=exits, carried=carried))
        return [args[k] if k < carried and params[k] in fixed else x for k, x in enumerate(exits)]

    def _unrolled(self, b: Builder, loop: Loop, state: list[Value], xs: list[Value]) -> list[Value]:
        rows, step = [], -1 if loop.reverse else 1
        for k in range(loop.length or 0)[::step]:
            results = self._inlined(b, loop.body, [*state, *(b.row(x, k) for x in xs)])
            state = results[: len(state)]
            rows.append(results[len(state) :])
        return [*state, *map(b.stack, zip(*rows[::step], strict=True))]
