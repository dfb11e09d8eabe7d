"""The cheap operations that XLA would repeat, and the fences that stop it.

XLA copies a cheap operation into every kernel that uses it, and with it all that it comes from. It
does not copy a division, so a division by a one that it cannot see stops that.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from workbench.ir.analysis import operands
from workbench.ir.builder import Builder, Env
from workbench.ir.nodes import Region, Value
from workbench.ir.table import Cost, definition, is_native

_LARGEST_VALUE = 16


class Tangle(NamedTuple):
    """Code on scalars or small arrays. Only the values that `matter` are followed."""

    region: Region
    matter: Callable[[Value], bool]

    def copies(self) -> int:
        """How many operations XLA would copy."""
        return self._cut(math.inf)[0]

    def fenced(self, largest: int) -> Region:
        """With a fence after each shared value that would bring more operations with it."""
        region, b, env, chosen = self.region, Builder(), Env(), self._cut(largest)[1]
        for op in region.ops:
            b.copy([op], env)
            env |= {x: b.emit("fence", env[x]) for x in op.results if x in chosen}
        return b.finish(region.params, region.results, env)

    def _cut(self, largest: float) -> tuple[int, set[Value]]:
        counted = (op for op in self.region.ops if any(map(self.matter, op.results)))
        uses = Counter(x for op in counted for x in set(operands(op)))
        cones: dict[Value, int] = {}
        total, chosen = 0, set()
        for k, op in enumerate(self.region.ops):
            cost = definition(op).cost
            if not is_native(op) or cost > Cost.CHEAP or op.result.size > _LARGEST_VALUE:
                continue
            cone = 1 << k if cost is Cost.CHEAP else 0
            for arg in op.args:
                cone |= cones.get(arg, 0)
            is_shared = self.matter(op.result) and uses[op.result] > 1
            if is_shared and cone.bit_count() > largest:
                chosen.add(op.result)
            else:
                cones[op.result] = cone
                total += is_shared * cone.bit_count()
        return total, chosen
