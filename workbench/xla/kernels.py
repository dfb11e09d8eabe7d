"""Asking XLA's CPU back end to compile a loop over scalars into one kernel.

From JAX 0.12 it does so unasked. Before, it does only for the smallest bodies, and runs any other
one operation at a time, which is 20 to 40 times slower. The request is not a supported one, and XLA
has aborted the process over it for a nested loop. So it is made only for outermost loops, and only
when the config asks.
"""

from workbench import compat
from workbench.coarsening.cost import is_scalar_code
from workbench.ir.builder import rewritten
from workbench.ir.nodes import Loop, Op, Region
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

ONE_KERNEL = switch(
    "one_kernel", "loop", "Compile a loop over scalars into one CPU kernel.", "fusion", 4
)


def _qualifies(op: Op) -> bool:
    plain_scan = isinstance(op, Loop) and (op.length or 0) > 1 and not op.levels
    return plain_scan and is_scalar_code(op.regions[0].ops)


def _run(region: Region, context: Context) -> Region | None:
    if compat.FUSES_LARGE_LOOPS or context.backend != "cpu":
        return None
    region = rewritten(region)
    jacobians = [op.regions[1] for op in region.ops if op.kind == "forward"]
    for op in (op for outermost in (region, *jacobians) for op in outermost.ops):
        if isinstance(op, Loop) and _qualifies(op):
            op.one_kernel = context.decide(ONE_KERNEL, op.site, False, at=op)
    return region


KERNELS = Pass(
    "kernels", "Compiles scalar loops into one kernel.", _run, (ONE_KERNEL,), is_phi_calculus=False
)
