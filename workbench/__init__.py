"""Faster JAX gradients by coarsening and phi-calculus, with the derivation shown."""

from workbench.experiments.compare import compare
from workbench.frontend.python import ConversionError
from workbench.pipeline.config import Config
from workbench.pipeline.explanation import Explanation, explain
from workbench.pipeline.transforms import (
    CoarseningError,
    CoarseningWarning,
    coarsen,
    grad,
    value_and_grad,
)
from workbench.tuning import Tuned, tune

__all__ = [
    "CoarseningError",
    "CoarseningWarning",
    "Config",
    "ConversionError",
    "Explanation",
    "Tuned",
    "coarsen",
    "compare",
    "explain",
    "grad",
    "tune",
    "value_and_grad",
]
