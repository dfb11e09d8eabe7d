"""The autotuner: a joint search over every pass's decisions, judged on real executables."""

from workbench.tuning.result import Tuned
from workbench.tuning.tune import tune

__all__ = ["Tuned", "tune"]
