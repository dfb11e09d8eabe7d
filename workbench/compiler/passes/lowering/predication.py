"""Branches as selects, once the derivative is taken, where a conditional stalls the device.

The run-time checks of our own rewrites become branches only then, and so do those of libraries.
"""

from collections.abc import Sequence

from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.flatten import can_flatten, flattened
from workbench.compiler.ir.nodes import Branch, Op, Region, Value
from workbench.compiler.rewrite import Context, Pass, Transformation, switch


class Predicated(Transformation):
    switch = switch(
        "predicate",
        "branch",
        "On a GPU, turn a branch of the gradient into a select.",
        "fusion",
    )
    op: Branch

    def _seconds(self) -> list[float]:
        on = self.context.target
        return [
            estimate.work(arm.ops, on) + len(estimate.kernel_results(arm.ops)) * on.launch
            for arm in self.op.regions
        ]

    def concerns(self) -> bool:
        return isinstance(self.op, Branch) and can_flatten(self.op)

    def baseline(self) -> Estimate:
        """The arm that a check expects is not known here, so it is taken to be the quickest."""
        return Estimate(min(self._seconds()) + self.context.target.stall)

    def estimate(self) -> Estimate:
        return Estimate(sum(self._seconds()))

    def build(self, b: Builder) -> list[Value]:
        return flattened(b, self.op)


def _run(region: Region, context: Context) -> Region | None:
    def predicated(b: Builder, op: Op) -> Sequence[Value] | None:
        return Predicated(op, context).if_chosen(b)

    is_wanted = context.target.stall and any(isinstance(op, Branch) for op in region.walk())
    return if_rewritten(region, predicated) if is_wanted else None


PREDICATION = Pass(
    "predication", "Turns branches that would stall a GPU into selects.", _run, (Predicated.switch,)
)
