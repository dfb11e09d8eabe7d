"""Building a loop out of parts of another."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from workbench.compiler.ir.builder import Builder, Env, if_rewritten
from workbench.compiler.ir.dataflow import cone, mark_activity
from workbench.compiler.ir.names import place_of, spoken
from workbench.compiler.ir.nodes import Carry, Loop, Op, Region, Value
from workbench.compiler.rewrite.records import Reason

#: The analysis of a loop takes time and memory for each pair of its variables.
_MOST_CARRIES = 256


class LoopBuilder:
    """A new loop with the iterations of `model`. `env` maps the model's values to its own."""

    def __init__(self, outer: Builder, model: Loop) -> None:
        self.outer, self.model = outer, model
        self.body = outer.nested()
        self.env: Env = {}
        self._carried: list[tuple[Value, Value]] = []
        self._read: list[tuple[Value, Value]] = []

    def carry(self, init: Value, name: str | None = None) -> Value:
        """Add a variable, and return its value at the start of an iteration."""
        self._carried.append((init, Value(init.type, name=name, active=init.active)))
        return self._carried[-1][1]

    @property
    def entries(self) -> list[Value]:
        return [entry for _, entry in self._carried]

    def read(self, array: Value, name: str | None = None) -> Value:
        """Scan an array, and return its row."""
        row = Value(array.type.with_shape(array.shape[1:]), name=name, active=array.active)
        self._read.append((array, row))
        return row

    def keep(
        self, carries: Iterable[Carry], through: Callable[[Value], Value] = lambda x: x
    ) -> None:
        """Take over these variables of the model, and all the arrays that it scans."""
        for carry in carries:
            self.env[carry.entry] = self.carry(through(carry.init), carry.entry.name)
            self.env[carry.entry].active = carry.entry.active
        for array, row in self.model.reads:
            self.env[row] = self.read(through(array), row.name)

    def compute(self, values: Sequence[Value]) -> list[Value]:
        """Copy what the model's body does to get `values`."""
        self.body.copy(cone(self.model.body.ops, values, stop=self.env), self.env)
        return [self.env.get(value, value) for value in values]

    def finish(
        self, nexts: Sequence[Value], rows: Sequence[Value] = (), **changes: Any
    ) -> tuple[list[Value], list[Value]]:
        """Append the loop. Returns the variables at its exit, and `rows` stacked."""
        inputs = [*self._carried, *self._read]
        exits = [entry.fresh() for _, entry in self._carried]
        arrays = [Value(row.type.with_shape((self.model.length or 0, *row.shape))) for row in rows]
        loop = replace(
            self.model,
            args=[arg for arg, _ in inputs],
            regions=[self.body.finish([param for _, param in inputs], [*nexts, *rows])],
            results=[*exits, *arrays],
            carried=len(exits),
            **changes,
        )
        mark_activity(Region([], [loop], []))
        if loop.results or loop.has_effects:
            self.outer.append(loop)
        self._loop = loop
        return exits, arrays

    def built(self) -> Loop:
        """The loop that `finish` appended, less the dead code in its body, to estimate or show."""
        body = self._loop.body
        live = Region(body.params, cone(body.ops, body.results), body.results)
        results = [result.fresh() for result in self._loop.results]
        return replace(self._loop, regions=[live], results=results)


def copy_of(b: Builder, loop: Loop, **changes: Any) -> list[Value]:
    """Append the loop as it is, and return its results. Pruning later drops what is not used."""
    env = b.copy([loop], {})
    for field, value in changes.items():
        setattr(b.ops[-1], field, value)
    return [env[result] for result in loop.results]


LoopRule = Callable[[Builder, Loop], Sequence[Value] | None]


def why_shut(loop: Loop) -> str | None:
    """Why no rule may take a loop apart, or None."""
    if loop.carried > _MOST_CARRIES:
        return Reason(
            f"it has {loop.carried:,} variables, over {_MOST_CARRIES}, so it runs as written"
        ).advising("Stack variables of one shape into an array.")
    pinned = (op for op in loop.body.walk() if not op.regions and op.is_pinned)
    if (op := next(pinned, None)) is None:
        return None
    where = place_of(op.source) if op.source else "each iteration"
    if op.has_effects:
        advice = "Return what is printed or sent as an output of the loop, and use it afterwards."
        return Reason(f"{where} has effects ({spoken(op)}), so it runs as written").advising(advice)
    why = f"{where} calls {spoken(op)}, which has a custom_vjp or a state, so it runs as written"
    advice = "A custom_jvp, or JAX's default generator of random numbers, would not be in the way."
    return Reason(why).advising(advice)


def is_open(op: Op) -> bool:
    """Whether `op` is a loop that rules may take apart."""
    return isinstance(op, Loop) and not op.is_settled and why_shut(op) is None


def each_loop(region: Region, rule: LoopRule, *, outermost_first: bool = False) -> Region | None:
    """Apply `rule` to each open loop, by default innermost first. None if it replaced none."""
    if not any(map(is_open, region.walk())):
        return None

    def apply(b: Builder, op: Op) -> Sequence[Value] | None:
        if isinstance(op, Loop) and is_open(op) and (results := rule(b, op)) is not None:
            return results
        if not outermost_first or op.is_settled:
            return None
        inner = [each_loop(own, rule, outermost_first=True) for own in op.regions]
        regions = [new or own for new, own in zip(inner, op.regions, strict=True)]
        return b.append(replace(op, regions=regions)) if any(inner) else None

    return if_rewritten(region, apply, deep=not outermost_first)
