"""Wrappers of ours around a user's function, which its conversion sees through."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Adapter(partial[Any]):
    """It changes how `func` is called, and leaves all the arithmetic to it."""

    def around(self, function: Callable[..., Any]) -> "Adapter":
        """The same for another function."""
        return type(self)(function, *self.args, **self.keywords)
