"""Asking XLA's CPU back end to compile a loop over scalars into one kernel.

Some releases do so unasked only for the smallest bodies, and run any other one operation at a time,
which is 20 to 40 times slower. The request is not a supported one, and XLA has aborted the process
over it for a nested loop. So it is made only for outermost loops, and only when the config asks.
"""

import math

from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import is_scalar_code
from workbench.ir.builder import rewritten
from workbench.ir.nodes import Loop, Op, Region

ONE_KERNEL = switch(
    "one_kernel", "loop", "Compile a loop over scalars into one CPU kernel.", "fusion", 4
)


def _qualifies(op: Op) -> bool:
    plain_scan = isinstance(op, Loop) and (op.length or 0) > 1 and not (op.levels or op.block)
    return plain_scan and is_scalar_code(op.regions[0].ops)


def _run(region: Region, context: Context) -> Region | None:
    on = context.target
    if not any(map(_qualifies, region.walk())) or not 0 < on.facts["kernel_bytes"] < math.inf:
        return None
    region, is_changed = rewritten(region), False
    jacobians = [op.regions[1] for op in region.ops if op.kind == "forward"]
    for op in (op for outermost in (region, *jacobians) for op in outermost.ops):
        if isinstance(op, Loop) and _qualifies(op):
            op.one_kernel = context.decide(ONE_KERNEL, op.site, False, at=op)
            is_changed |= op.one_kernel
    return region if is_changed else None


KERNELS = Pass(
    "kernels", "Compiles scalar loops into one kernel.", _run, (ONE_KERNEL,), is_phi_calculus=False
)
