"""Warnings that point at the user's own line, however deep in a trace they arise."""

import inspect
import traceback
import warnings

_NOT_THEIRS = {"workbench", "jax", "contextlib"}


def warn(message: str, category: type[Warning]) -> None:
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    level = next((k for k, name in enumerate(packages, 1) if name not in _NOT_THEIRS), 1)
    warnings.warn(message, category, stacklevel=level)
