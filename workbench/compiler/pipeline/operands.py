"""The arrays that a program takes in place of constants, laid out as XLA would have folded them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder, spans_of
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.nodes import Op, Region, Type, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.passes.data.summaries.known import folded

#: Passing an array to a call takes as long as reading this many elements out of another.
_LARGEST_PACKED = 256


def _is_strided(op: Op) -> bool:
    if op.kind != "slice":
        return op.kind == "transpose"
    return spans_of(op.params)[0].step != 1 or op.result.shape[1:] != op.args[0].shape[1:]


class Operands:
    """`body` is the program with `count` new first parameters, for the `given` old ones.

    A column or a transpose of one is copied out beforehand, and small ones are packed together.
    The first `kept` stay as they are, whether or not they are read.
    """

    def __init__(self, region: Region, given: int, kept: int) -> None:
        self._given, self._kept = region.params[:given], kept
        views, strided = {x for x in self._given if x.type.is_plain}, set[Value]()
        for op in region.ops:
            if op.kind in ("reshape", "slice", "transpose") and op.args[0] in views:
                views.add(op.result)
                strided.update(op.results if op.args[0] in strided or _is_strided(op) else ())
        rest = [op for op in region.ops if strided.isdisjoint(op.results)]
        rest = pruned(Region([], rest, region.results)).ops
        own = (x for x in inputs_of(rest, region.results) if x not in region.params[given:])
        read = [x for x in own if x not in self._given[:kept]]
        self._moves = cone(region.ops, read)
        self._whole = [x for x in read if x.size > _LARGEST_PACKED or not x.type.is_plain]
        self._packs: dict[Any, list[Value]] = {}
        for x in (x for x in read if x not in self._whole):
            self._packs.setdefault(x.dtype, []).append(x)
        self.body = self._rebuilt(rest, region)
        self.count = kept + len(self._whole) + len(self._packs)

    def _rebuilt(self, ops: list[Op], region: Region) -> Region:
        b, arguments = Builder(verbatim=True), region.params[len(self._given) :]
        env = {x: x.fresh() for x in (*self._given[: self._kept], *self._whole)}
        params = list(env.values())
        for dtype, parts in self._packs.items():
            params.append(Value(Type((sum(x.size for x in parts),), dtype), name="stored"))
            start = 0
            for x in parts:
                env[x] = b.reshape(b.rows(params[-1], start, (start := start + x.size)), x.shape)
        env |= {x: x.fresh() for x in arguments}
        return b.finish([*params, *(env[x] for x in arguments)], region.results, b.copy(ops, env))

    def of(self, arrays: Sequence[Any]) -> list[Any]:
        """The values of the new parameters, from those of the old."""
        env = dict(zip(self._given, arrays, strict=True))
        for op in self._moves:
            env[op.result] = folded(op, [np.asarray(env[op.args[0]])])
        packs = ([np.ravel(np.asarray(env[x])) for x in parts] for parts in self._packs.values())
        return [*arrays[: self._kept], *(env[x] for x in self._whole), *map(np.concatenate, packs)]
