"""Wrappers of ours around a user's function, which its conversion sees through."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self


class Adapter(partial[Any]):
    """It changes how `func` is called, and leaves all the arithmetic to it."""

    def __new__(cls, function: Callable[..., Any], /, **keywords: Any) -> Self:
        """`partial` would merge it with another, inside or around it, and so skip a `__call__`.

        It leaves alone one that has attributes.
        """
        adapter = super().__new__(cls, cls)
        adapter.__setstate__((function, (), keywords, {"_is_adapter": True}))  # type: ignore[attr-defined]
        return adapter

    def around(self, function: Callable[..., Any]) -> "Adapter":
        """The same for another function."""
        return type(self)(function, **self.keywords)
