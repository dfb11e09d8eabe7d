"""A call whose code is rewritten only when it is lowered, after every transformation of JAX's.

Differentiating or batching it gives more such calls. So a rewrite sees the sweeps that really run,
and has only to keep their values.
"""

from collections.abc import Callable, Sequence
from typing import Any

from workbench import compat

#: From a closed jaxpr and what it is lowered for, to a function with its values.
Rewrite = Callable[[Any, compat.Destination], Callable[..., Sequence[Any]]]

LATE_CALL = "late_call"
_primitive = compat.call_primitive(
    LATE_CALL, lambda destination, jaxpr, rewrite: rewrite(jaxpr, destination)
)


def late_call(jaxpr: Any, rewrite: Rewrite, *args: Any) -> list[Any]:
    """The results of a closed jaxpr that closes over nothing traced, and at most prints."""
    return list(_primitive.bind(*args, jaxpr=jaxpr, rewrite=rewrite))
