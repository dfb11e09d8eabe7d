"""JAX's private names. Any release may drop one, which then costs speed and never a result."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any


def private(path: str, otherwise: Any = None) -> Any:
    """What a dotted path names, or `otherwise` if that is gone."""
    module, _, name = path.rpartition(".")
    return getattr(_module(module), name, otherwise)


@cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def switched_off(option: str) -> AbstractContextManager[Any]:
    """Within this, in this thread, an option of JAX's is off if there is such an option."""
    context: AbstractContextManager[Any] = private(f"jax._src.config.{option}", nullcontext)(False)
    return context
