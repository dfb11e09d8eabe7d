"""What generated code calls, besides JAX itself. Generated code imports this as `rt`."""

import os

from workbench import compat
from workbench.compat import one_minus_square
from workbench.runtime.checkpoints import checkpointed
from workbench.runtime.conditioning import is_in_range, is_well_conditioned
from workbench.runtime.fallback import guarded
from workbench.runtime.members import any_member, masked
from workbench.runtime.powers import (
    affine_power,
    falling_powers,
    forced_power,
    is_sound,
    scalar_power,
    varying_power,
)
from workbench.runtime.predicates import everywhere, fence, gate
from workbench.runtime.stable import (
    exp_minus_one,
    rescued_sum,
    sigmoid,
    sigmoid_slope,
    softplus,
    times_exp,
    times_sigmoid,
    times_sigmoid_slope,
)
from workbench.runtime.stacks import unspecified
from workbench.runtime.steps import blocked_scan, recomputing
from workbench.runtime.tangents import spliced, with_jacobian
from workbench.runtime.wide import in_64_bits, recomputed

__all__ = [
    "affine_power",
    "any_member",
    "blocked_scan",
    "checkpointed",
    "everywhere",
    "exp_minus_one",
    "falling_powers",
    "fence",
    "forced_power",
    "gate",
    "guarded",
    "in_64_bits",
    "is_in_range",
    "is_sound",
    "is_well_conditioned",
    "masked",
    "one_minus_square",
    "recomputed",
    "recomputing",
    "rescued_sum",
    "scalar_power",
    "sigmoid",
    "sigmoid_slope",
    "softplus",
    "spliced",
    "times_exp",
    "times_sigmoid",
    "times_sigmoid_slope",
    "unspecified",
    "varying_power",
    "with_jacobian",
]

compat.hide_from_source_lines(os.path.dirname(__file__))
