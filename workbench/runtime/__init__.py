"""What generated code calls, besides JAX itself. Generated code imports this as `rt`."""

from workbench.runtime.checkpoints import checkpointed
from workbench.runtime.lanes import everywhere, gate
from workbench.runtime.powers import affine_power, forced_power, scalar_power, varying_power
from workbench.runtime.stable import exp_minus_one, sigmoid, sigmoid_slope, softplus, times_exp
from workbench.runtime.steps import kernel_scan, recomputing
from workbench.runtime.tangents import spliced, with_jacobian

__all__ = [
    "affine_power",
    "checkpointed",
    "everywhere",
    "exp_minus_one",
    "forced_power",
    "gate",
    "kernel_scan",
    "recomputing",
    "scalar_power",
    "sigmoid",
    "sigmoid_slope",
    "softplus",
    "spliced",
    "times_exp",
    "varying_power",
    "with_jacobian",
]
