"""A NumPyro model whose costly sites are replaced by one coarsened factor.

The model runs as it is, so its latent variables, constraints, plates and deterministic sites meet
NumPyro's handlers as usual. Only the densities of its observed sites, and of all sites in a `scan`,
are held back. What that leaves of the work on the data is dead code.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro import handlers, primitives
from numpyro.infer.util import compute_log_probs

from workbench.api.calls import name_of
from workbench.api.staging import CoarseningWarning
from workbench.api.transforms import coarsen
from workbench.frontend.python.adapters import Adapter
from workbench.warning import warn

Message = dict[str, Any]

#: The name of the site that holds the densities.
FACTOR = "bound_log_density"
#: Under any other handler, such as a plate or a mask, one factor could not stand for many sites.
#: NumPyro's samplers use the last two, which it does not export.
_HARMLESS = """block condition infer_config reparam replay scale seed substitute trace
    _substitute_default_key _without_rsample_stop_gradient""".split()
#: The model is run twice, and gives the same both times if its messages are of these types.
_REPEATABLE = ("control_flow", "deterministic", "inspect", "param", "plate", "sample", "subsample")


def _is_harmless(handler: Any) -> bool:
    kinds = (x.__name__ for x in type(handler).__mro__ if x.__module__.startswith("numpyro."))
    return any(x in _HARMLESS for x in kinds) and not jnp.ndim(getattr(handler, "scale", 1))


def _singles_out(handler: Any, msg: Message) -> bool:
    """Whether it would do to this site what it does not to the factor."""
    if isinstance(handler, handlers.block):
        factor = msg | {"name": FACTOR, "is_observed": True}
        return bool(handler.hide_fn(msg) != handler.hide_fn(factor))
    named = (getattr(handler, each, None) for each in ("data", "config"))
    return msg["is_observed"] and any(isinstance(x, Mapping) and msg["name"] in x for x in named)


def _only_draws(handler: Any) -> bool:
    """As under `Predictive`, where no density is wanted."""
    return isinstance(handler, handlers.mask) and handler.mask is False


class _HoldingBack(primitives.Messenger):
    """It notes the values that the model is given, and the sites whose densities it holds back."""

    def __init__(self, outer: list[Any]) -> None:
        super().__init__()
        self.values, self.sites = dict[str, Any](), dict[str, Message]()
        self._outer, self._is_repeatable, self._awaited = outer, True, set[str]()

    def process_message(self, msg: Message) -> None:
        self._is_repeatable &= msg["type"] in _REPEATABLE
        if not self._is_repeatable:
            return
        is_held = msg["type"] == "sample" and (msg["is_observed"] or msg.get("_control_flow_done"))
        if is_held and not any(_singles_out(x, msg) for x in self._outer):
            self.sites[msg["name"]] = dict(msg)
            if msg["is_observed"]:
                msg["stop"] = True
                return
            msg["fn"] = msg["fn"].mask(False)
        is_subsampled = msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0])
        if is_subsampled or msg["type"] in ("sample", "param"):
            self._awaited.add(msg["name"])

    def postprocess_message(self, msg: Message) -> None:
        if msg.get("name") in self._awaited:
            self._awaited.remove(msg["name"])
            self.values[msg["name"]] = msg["value"]


class _Done(Exception):
    """The model has come to a message that cannot be repeated. No density after it is held back."""


class _Until(primitives.Messenger):
    def process_message(self, msg: Message) -> None:
        if msg["type"] not in _REPEATABLE:
            raise _Done


class _Density(Adapter):
    """The log density of each site that is named, at given values of the others."""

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

        return compute_log_probs(model, (), {}, {})[0]


def _density_of(site: Message) -> Any:
    scale = 1 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))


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
        if others := [type(x).__name__ for x in outer if not _is_harmless(x)]:
            if not any(map(_only_draws, outer)):
                self._warn(others)
            return self._model(*args, **kwargs)
        with (held := _HoldingBack(outer)):
            result = self._model(*args, **kwargs)
        if held.sites:
            with _without_handlers():
                found = self._density(frozenset(held.sites), held.values, *args, **kwargs)
            # A handler adds sites of its own, such as the Jacobian of a constraint.
            added = (_density_of(x) for name, x in held.sites.items() if name not in found)
            numpyro.factor(FACTOR, sum([*found.values(), *added]))
        return result

    def _warn(self, handler_names: list[str]) -> None:
        reason = f"it is called under the handler {handler_names[0]}"
        reason = "it has discrete variables to enumerate" if "enum" in handler_names else reason
        name = name_of(self._model)
        warn(f"{name} is left to NumPyro: {reason}", CoarseningWarning)
