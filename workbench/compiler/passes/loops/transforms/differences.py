"""Second-order recurrences in terms of their differences.

With state (x, older), the powers of a fine time step have large entries that cancel, and squaring
them loses digits. With state (x, x - older) they do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.compiler.analysis.linearity import LinearPart
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Carry, Value


@dataclass(frozen=True)
class Differences:
    """From the position of each carry that holds another's last value, to that other's."""

    newer: dict[int, int]

    @classmethod
    def among(cls, carries: Sequence[Carry]) -> "Differences":
        positions = {carry.entry: k for k, carry in enumerate(carries)}
        lagging = {k: positions[c.next] for k, c in enumerate(carries) if c.next in positions}
        return cls({older: newer for older, newer in lagging.items() if newer not in lagging})

    def swapped(self, b: Builder, values: Sequence[Value]) -> list[Value]:
        """The state in the other form. This is its own inverse."""
        return [
            b.emit("sub", values[self.newer[k]], value) if k in self.newer else value
            for k, value in enumerate(values)
        ]

    def of_linear_part(self, part: LinearPart) -> LinearPart:
        b = Builder(fold_zeros=True)
        params = [param.fresh() for param in part.params]
        env = b.copy(part.ops, dict(zip(part.params, self.swapped(b, params), strict=True)))
        moved, scaled = (
            self.swapped(b, [env.get(x, x) for x in half]) for half in (part.moved, part.scaled)
        )
        return replace(part, ops=b.ops, params=params, moved=moved, scaled=scaled)
