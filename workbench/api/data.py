"""A function with some of its arguments fixed, by name."""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any

import jax

from workbench import compat
from workbench.compiler.frontend.python.adapters import Adapter


class WithData(Adapter):
    """Its positional arguments are those that are not among its `keywords`, in order."""

    def around(self, function: Callable[..., Any]) -> "WithData":
        return WithData(function, **self.keywords)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.func).parameters.values())
        except ValueError:
            return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature([x for x in self._parameters if x.name not in self.keywords])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & self.keywords.keys():
            raise TypeError(f"{name} is bound already: leave it out of the call, or bind it anew")
        kwargs, given = {**kwargs, **self.keywords}, list(args)
        for k, parameter in enumerate(self._parameters):
            is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if is_positional and parameter.name in self.keywords and k < len(given):
                given.insert(k, kwargs.pop(parameter.name))
        return self.func(*given, **kwargs)


def config_for(f: Any, config: Any) -> Any:
    """The one that is given, or else the one that `bind` was."""
    return getattr(f, "config", None) if config is None and isinstance(f, WithData) else config


def unstaged(f: Any) -> Any:
    """`f`; or, if `bind` made it, the function that does all its work in each call."""
    return f.around(f.func) if isinstance(f, WithData) else f


def snapshot(name: str, value: Any) -> Any:
    """A copy that later changes do not reach. Tracers, functions and sentinels are not copied."""
    kept = {
        id(leaf): leaf
        for leaf in jax.tree.leaves(value)
        if isinstance(leaf, jax.core.Tracer | ModuleType) or callable(leaf) or type(leaf) is object
    }
    try:
        with compat.outside_any_trace():
            return copy.deepcopy(value, kept)
    except TypeError as error:
        raise TypeError(f"{name} cannot be bound, since it cannot be copied: {error}") from None
