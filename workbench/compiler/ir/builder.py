"""Appending operations to a region, with folding and common subexpressions shared."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compiler.ir.constants import FOLD_LIMIT, constant, foldable, uniform
from workbench.compiler.ir.nodes import Branch, Op, Opaque, Region, Source, Spliced, Type, Value
from workbench.compiler.ir.table import TABLE, Definition, carries_derivative, definition, is_native

Env = dict[Value, Value]
#: Given an operation not yet in the builder, appends its replacement and returns its results.
Rule = Callable[["Builder", Op], Sequence[Value] | None]


class Builder:
    """A region under construction.

    With `fold_zeros`, 0 * x is 0. That holds for structural zeros, such as a tangent known to be
    zero, but not for a user's, since x may be infinite. What is copied with zeros put in is
    another quantity, and so does not keep its name. A `verbatim` builder folds constants and
    nothing else, so that repeated code still looks alike.
    """

    def __init__(
        self, parent: Builder | None = None, *, fold_zeros: bool = False, verbatim: bool = False
    ) -> None:
        self.ops: list[Op] = []
        self.source: Source | None = parent.source if parent else None
        self.fold_zeros = fold_zeros
        self.verbatim = verbatim
        self._parent = parent
        self._shared: dict[Any, list[Value]] = {}

    def nested(self) -> Builder:
        """A builder for a region inside this one."""
        return Builder(self, fold_zeros=self.fold_zeros, verbatim=self.verbatim)

    @contextmanager
    def folding_zeros(self, on: bool = True) -> Iterator[None]:
        before, self.fold_zeros = self.fold_zeros, on
        yield
        self.fold_zeros = before

    def finish(
        self, params: Iterable[Value], results: Iterable[Value], env: Env | None = None
    ) -> Region:
        """The region that has been built. `env` renames its results, as it does in `copy`."""
        return Region(list(params), self.ops, [(env or {}).get(x, x) for x in results])

    def emit(self, kind: str, *operands: Value | float, **params: Any) -> Value:
        """The result of a known operation. A Python number takes the dtype of the last operand."""
        args = _as_values(operands)
        if (entry := TABLE.get(kind)) is None:
            nearest = difflib.get_close_matches(kind, TABLE, n=1)
            raise KeyError(
                f"there is no operation {kind!r}" + "".join(f". Is it {x!r}?" for x in nearest)
            )
        if entry.infer is None:
            raise ValueError(f"a builder cannot emit {kind!r}, whose types only JAX knows")
        type = entry.infer(*(arg.type for arg in args), **params)
        if entry.fold and type.size <= FOLD_LIMIT and all(map(foldable, args)):
            with np.errstate(all="ignore"):
                return constant(entry.fold(*(arg.const for arg in args), **params), type.dtype)
        simpler = None if self.verbatim else self._simplified(entry, args, params, type)
        if simpler is not None:
            return simpler
        ordered = sorted(args, key=id) if entry.commutes else args
        key = (kind, *ordered, *sorted(params.items()))
        if (known := self._find(key)) is None:
            known = self._shared[key] = [Value(type, active=carries_derivative(kind, args, type))]
            self.ops.append(
                Op(kind=kind, args=args, results=known, params=params, source=self.source)
            )
        return known[0]

    def _simplified(
        self, entry: Definition, args: list[Value], params: dict[str, Any], type: Type
    ) -> Value | None:
        """A broadcast comes after the elementwise work that does not need it."""
        if entry.elementwise:
            narrow = list(map(unbroadcast, args))
            if any(new is not old for new, old in zip(narrow, args, strict=True)):
                return self.broadcast(self.emit(entry.kind, *narrow, **params), type.shape)
        found = entry.simplify(self, *args, **params) if entry.simplify else None
        return found if found is None or found.type == type else self.broadcast(found, type.shape)

    def append(self, op: Op) -> list[Value]:
        """Add an operation that is in no region yet, and return what stands for its results."""
        if is_native(op):
            # With zeros put in, a product is one of ours, which an accelerator is not to round.
            is_ours = self.fold_zeros and op.params.get("exact") is False
            params = {**op.params, "exact": True} if is_ours else op.params
            value = self.emit(op.kind, *op.args, **params)
            if (same := value.made_by(op.kind)) and not self.fold_zeros:
                same.site = same.site or op.site
            return [value]
        if isinstance(op, Branch) and foldable(op.args[0]) and not self.verbatim:
            return self.inline(
                op.regions[int(np.clip(op.args[0].const, 0, len(op.regions) - 1))], []
            )
        if (fold := definition(op).fold) and all(map(foldable, op.args)) and not self.verbatim:
            return [constant(fold(*(x.const for x in op.args)), op.result.dtype)]
        if isinstance(op, Opaque) and not op.is_pinned:
            key = (op.identity, *op.args)
            if (known := self._find(key)) is not None:
                return known
            self._shared[key] = op.results
        if not op.regions:
            for result in op.results:
                result.active |= carries_derivative(op.kind, op.args, result.type)
        op.source = op.source or self.source
        self.ops.append(op)
        return op.results

    def copy(self, ops: Iterable[Op], env: Env, rule: Rule | None = None, deep: bool = True) -> Env:
        """Append copies of `ops`, with values renamed by `env`, which gains their results.

        `rule` may replace each copy. If `deep`, it is first applied inside the copy's regions.
        """
        outer = self.source
        for op in ops:
            self.source = op.source or outer
            regions = [
                self._copied(op, region, env, rule if deep else None) for region in op.regions
            ]
            new = replace(
                op,
                args=[env.get(arg, arg) for arg in op.args],
                results=[result.fresh() for result in op.results],
                regions=regions,
            )
            results = rule(self, new) if rule else None
            for old, value in zip(
                op.results, self.append(new) if results is None else results, strict=True
            ):
                env[old] = value
                if not self.fold_zeros:
                    value.adopt_name(old.name)
        self.source = outer
        return env

    def inline(
        self, region: Region, args: Iterable[Value], rule: Rule | None = None
    ) -> list[Value]:
        """Append a copy of a region applied to `args`, and return its results."""
        env = self.copy(region.ops, dict(zip(region.params, args, strict=True)), rule)
        return [env.get(result, result) for result in region.results]

    def _copied(self, op: Op, region: Region, env: Env, rule: Rule | None) -> Region:
        inner = Builder() if isinstance(op, Spliced) else self.nested()
        params = [param.fresh() for param in region.params]
        env.update(zip(region.params, params, strict=True))
        inner.copy(region.ops, env, None if op.is_settled else rule)
        return inner.finish(params, region.results, env)

    def _find(self, key: Any) -> list[Value] | None:
        if self.verbatim:
            return None
        known = self._shared.get(key)
        return self._parent._find(key) if known is None and self._parent else known

    # Shorthands for operations whose parameters are tedious to write.

    def full(self, type: Type, number: Any) -> Value:
        return self.broadcast(constant(number, type.dtype), type.shape)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit("reshape", x, shape=tuple(shape))

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        """As in NumPy: missing axes are added in front."""
        if x.shape and len(x.shape) < len(shape):
            x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return self.emit("broadcast", x, shape=tuple(shape))

    def convert(self, x: Value, dtype: Any) -> Value:
        return self.emit("convert", x, dtype=np.dtype(dtype))

    def move_axis(self, x: Value, old: int, new: int) -> Value:
        axes = list(range(len(x.shape)))
        axes.insert(new % len(axes), axes.pop(old))
        return self.emit("transpose", x, axes=tuple(axes))

    def sliced(self, x: Value, spans: Sequence[range]) -> Value:
        """The elements of `x` at these indices along each axis, of which there is at least one."""
        starts, limits = tuple(s.start for s in spans), tuple(span[-1] + 1 for span in spans)
        strides = tuple(span.step if len(span) > 1 else 1 for span in spans)
        return self.emit("slice", x, starts=starts, limits=limits, strides=strides)

    def rows(self, x: Value, start: int, limit: int, stride: int = 1, axis: int = 0) -> Value:
        """x[start:limit:stride] along one axis."""
        spans = [(start, limit, stride) if k == axis else (0, n, 1) for k, n in enumerate(x.shape)]
        starts, limits, strides = zip(*spans, strict=True)
        return self.emit("slice", x, starts=starts, limits=limits, strides=strides)

    def row(self, x: Value, index: int, axis: int = 0) -> Value:
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return self.reshape(self.rows(x, index, index + 1, axis=axis), shape)

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.emit("concat", *(self.reshape(part, shape) for part in parts), axis=axis)


def unbroadcast(x: Value) -> Value:
    """The smallest value that `x` is a broadcast of."""
    if x.shape and (number := uniform(x)) is not None:
        return constant(number)
    return op.args[0] if (op := x.made_by("broadcast")) else x


def spans_of(params: Any) -> list[range]:
    """The indices that a slice takes along each axis."""
    return list(map(range, params["starts"], params["limits"], params["strides"]))


def _as_values(operands: Sequence[Value | float]) -> list[Value]:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    return [x if isinstance(x, Value) else constant(x, dtypes[-1]) for x in operands]


def rewritten(region: Region, rule: Rule | None = None, *, deep: bool = True) -> Region:
    """A copy of `region`, with `rule` applied to each operation, innermost first."""
    builder = Builder()
    params = [param.fresh() for param in region.params]
    env = builder.copy(region.ops, dict(zip(region.params, params, strict=True)), rule, deep)
    return builder.finish(params, region.results, env)


def if_rewritten(region: Region, rule: Rule, *, deep: bool = True) -> Region | None:
    """`rewritten`, or None if the rule replaced nothing."""
    has_replaced = False

    def watched(b: Builder, op: Op) -> Sequence[Value] | None:
        nonlocal has_replaced
        results = rule(b, op)
        has_replaced |= results is not None
        return results

    result = rewritten(region, watched, deep=deep)
    return result if has_replaced else None


def each_region(region: Region, transform: Callable[[Region, str], Region | None]) -> Region | None:
    """A copy of `region`, with `transform` applied to each region in it, and last to itself.

    It also gets a name for the region's place. It declines by returning None, and if it
    always does, so does this.
    """

    def inside(b: Builder, op: Op) -> list[Value] | None:
        regions = () if op.is_settled else enumerate(op.regions)
        new = [transform(inner, f"{op.site}.{k}") for k, inner in regions]
        if not any(new):
            return None
        pairs = zip(new, op.regions, strict=True)
        return b.append(replace(op, regions=[changed or own for changed, own in pairs]))

    inner = if_rewritten(region, inside) if any(op.regions for op in region.ops) else None
    return transform(inner or rewritten(region), "") or inner
