"""The autotuner: a joint search over every pass's decisions, judged on real executables."""

from workbench.tuning.tune import Tuned, tune

__all__ = ["Tuned", "tune"]
