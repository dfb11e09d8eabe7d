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

__all__ = [
    "CoarseningError",
    "CoarseningWarning",
    "Config",
    "ConversionError",
    "Explanation",
    "coarsen",
    "compare",
    "explain",
    "grad",
    "value_and_grad",
]
