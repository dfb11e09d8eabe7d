"""What a system's module gives: the ways in which it can run a program, and each one built."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Way(NamedTuple):
    """The keywords of the module's `build`."""

    options: dict[str, Any]
    #: It is slower, and is tried only if no other gives the right result.
    is_fallback: bool = False


class Built(NamedTuple):
    #: It gives the results and then the gradient, as the system's own arrays.
    call: Callable[[], Any]
    as_numpy: Callable[[Any], list[np.ndarray]]
    #: How it runs, for a reader.
    words: str
    #: The first call compiles it.
    is_lazy: bool = False
    #: Memory that it keeps between calls, to work in.
    work_bytes: int = 0
