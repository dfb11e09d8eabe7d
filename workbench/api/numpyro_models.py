"""A NumPyro model whose costly sites are replaced by one coarsened factor.

The model runs as it is, so its latent variables, constraints, plates and deterministic sites meet
NumPyro's handlers as usual. Only the densities of its observed sites, and of all sites in a `scan`,
are held back. What that leaves of the work on the data is dead code.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro import handlers, primitives
from numpyro.infer.util import log_density

from workbench.api.calls import name_of
from workbench.api.staging import CoarseningWarning
from workbench.api.transforms import coarsen
from workbench.frontend.python.adapters import Adapter

Message = dict[str, Any]

#: The name of the site that holds the densities.
FACTOR = "bound_log_density"
#: Under any other handler, such as a plate or a mask, one factor could not stand for many sites.
_HARMLESS = (
    *(handlers.block, handlers.condition, handlers.infer_config, handlers.reparam),
    *(handlers.replay, handlers.scale, handlers.seed, handlers.substitute, handlers.trace),
)
#: The model is run twice, and gives the same both times if its messages are of these types.
_REPEATABLE = ("control_flow", "deterministic", "inspect", "param", "plate", "sample", "subsample")


def _is_harmless(handler: Any) -> bool:
    is_uniform = not isinstance(handler, handlers.scale) or not jnp.ndim(handler.scale)
    return isinstance(handler, _HARMLESS) and is_uniform


class _HoldingBack(primitives.Messenger):
    """It notes the values that the model is given, and the sites whose densities it holds back."""

    def __init__(self, outer: list[Any]) -> None:
        super().__init__()
        self.values, self.names = dict[str, Any](), list[str]()
        self._is_repeatable = True
        given = (getattr(handler, "data", None) or () for handler in outer)
        self._given = {name for names in given for name in names}

    def process_message(self, msg: Message) -> None:
        self._is_repeatable &= msg["type"] in _REPEATABLE
        if msg["type"] != "sample" or not self._is_repeatable:
            return
        if msg["is_observed"] and msg["name"] not in self._given:
            msg["stop"] = True
        elif msg.get("_control_flow_done") and not msg["is_observed"]:
            msg["fn"] = msg["fn"].mask(False)
        else:
            return
        self.names.append(msg["name"])

    def postprocess_message(self, msg: Message) -> None:
        is_subsampled = msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0])
        is_given = msg["type"] in ("sample", "param") and not msg.get("stop")
        if is_subsampled or (is_given and self._is_repeatable):
            self.values[msg["name"]] = msg["value"]


class _Done(Exception):
    """The model has come to a message that cannot be repeated. No density after it is held back."""


class _Until(primitives.Messenger):
    def process_message(self, msg: Message) -> None:
        if msg["type"] not in _REPEATABLE:
            raise _Done


class _Density(Adapter):
    """The log density of the sites that are named, at given values of the others."""

    def __call__(self, /, *given: Any, **kwargs: Any) -> Any:
        (names, values, *args) = given

        def is_hidden(msg: Message) -> bool:
            return msg["type"] == "sample" and msg["name"] not in names

        def model() -> None:
            try:
                with handlers.block(hide_fn=is_hidden), handlers.substitute(data=values), _Until():
                    self.func(*args, **kwargs)
            except _Done:
                pass

        return log_density(model, (), {}, {})[0]


@contextmanager
def _without_handlers() -> Iterator[None]:
    outer = primitives._PYRO_STACK[:]
    primitives._PYRO_STACK.clear()
    try:
        yield
    finally:
        primitives._PYRO_STACK[:] = outer


class Model:
    def __init__(self, model: Callable[..., Any]) -> None:
        self._model, self._density = model, coarsen(_Density(model))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = primitives._PYRO_STACK[:]
        if any(type(handler).__name__ == "enum" for handler in outer):
            reason = "it has discrete variables to enumerate"
            name = name_of(self._model)
            warnings.warn(f"{name} is left to NumPyro: {reason}", CoarseningWarning, stacklevel=3)
        if not all(map(_is_harmless, outer)):
            return self._model(*args, **kwargs)
        with (held := _HoldingBack(outer)):
            result = self._model(*args, **kwargs)
        if held.names:
            with _without_handlers():
                density = self._density(frozenset(held.names), held.values, *args, **kwargs)
            numpyro.factor(FACTOR, density)
        return result
