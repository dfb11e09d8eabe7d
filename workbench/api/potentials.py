"""The potential energy that NUTS differentiates, as a function of a NumPyro model's latent values.

It is recorded just as a bound model's is. So it is the program that `bind` compiles, with the same
fingerprint and sites, and each density has the line of its `sample` statement.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpyro import distributions, handlers, infer, primitives

from workbench import compat
from workbench.api.calls import Function, name_of
from workbench.api.guards.state import with_own_handlers
from workbench.api.numpyro_models import Run, Sent, Site, called, total_of
from workbench.compiler.ir.nodes import Source

Latents = dict[str, Any]

#: NUTS tries more, but it has compiled the model by then.
_MOST_STARTS = 10

compat.hide_from_source_lines(__file__)


class _Probe(primitives.Messenger):
    """It ends the run at a latent site that none of the function's own handlers gives a value."""

    has_sites = False

    def process_message(self, msg: Site) -> None:
        self.has_sites = True
        if msg["type"] == "sample" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            raise Sent


def is_model(call: Function) -> bool:
    """Whether it has a latent site to be filled in, or has sites and no result."""
    try:
        with handlers.seed(rng_seed=0), (probe := _Probe()):
            return call() is None and probe.has_sites
    except Sent:
        return True


class _DefaultKey(primitives.Messenger):
    """Under NUTS, a model that asks for a key always gets this one."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def _is_latent(site: Site) -> bool:
    return bool(site["type"] == "sample" and not site["is_observed"])


def _is_continuous(site: Site) -> bool:
    return _is_latent(site) and not site["fn"].support.is_discrete


def _obstacle(sites: dict[str, Site]) -> str | None:
    """Why NUTS cannot sample from a model with this trace."""
    for name, site in sites.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            return f"the plate {name!r} takes a subsample. Leave out its subsample_size"
        if not _is_latent(site):
            continue
        if isinstance(site["fn"], distributions.Delta):
            return f"the site {name!r} has a Delta distribution. Use numpyro.deterministic"
        if not _is_continuous(site) and not site["fn"].has_enumerate_support:
            return (
                f"the latent site {name!r} is discrete, and a {type(site['fn']).__name__} cannot "
                "be enumerated. If it is observed, give the model its data"
            )
    has_latents = any(map(_is_continuous, sites.values()))
    return None if has_latents else "it has no continuous latent site"


class _Recorded:
    """In place of a bound model's `Densities`, it keeps the program and computes nothing."""

    def __init__(self, latents: Latents, *, wants_sites: bool) -> None:
        self._count, self._wants_sites = len(jax.tree.leaves(latents)), wants_sites
        self.jaxpr: Any = None
        self.sites: dict[Source, str] = {}

    def __call__(self, run: Run, jaxpr: Any, inputs: Sequence[Any]) -> Any:
        # Any further input is the result of an operation that could not be recorded.
        self.jaxpr = jaxpr if len(inputs) == self._count else None
        self.sites = _sites_by_line(run) if self._wants_sites else {}
        return jnp.zeros((), jaxpr.out_avals[0].dtype)


def _replayed(_: Run | None, jaxpr: Any, inputs: Sequence[Any]) -> Any:
    return jaxpr_as_fun(jaxpr)(*inputs)[0]


def _sites_by_line(run: Run) -> dict[Source, str]:
    """A `sample` statement has its own sites, and any other line those that need its work."""
    own, needing = (defaultdict[Source, dict[str, None]](dict) for _ in range(2))
    for key, (place, jaxpr) in run.parts().items():
        # NumPyro adds such a site for the change of variables of each constrained one.
        name = key[1:].removesuffix("_log_det") if key.endswith("_log_det") else key
        for frame in filter(None, [compat.frame_at(place)]):
            own[Source(frame.file_name, frame.start_line)][name] = None
        for frame in filter(None, map(compat.user_frame, compat.equations_in(jaxpr))):
            needing[Source(frame.file_name, frame.start_line)][name] = None
    return {line: ", ".join(names) for line, names in (needing | own).items()}


class Posterior:
    """`model` takes no arguments."""

    def __init__(self, model: Function, init_strategy: Any = None) -> None:
        self.model, self.name = model, name_of(model)
        self._strategy = init_strategy or infer.init_to_uniform
        sites = self._drawn(0)
        if obstacle := _obstacle(sites):
            raise ValueError(f"NUTS cannot sample from {self.name}, since {obstacle}")
        fixed = (x for x in sites.values() if x["type"] in ("param", "mutable"))
        self._fixed = {site["name"]: site["value"] for site in fixed}
        self._is_enumerated = any(_is_latent(x) and not _is_continuous(x) for x in sites.values())
        frames = (y for x in sites.values() for y in x.get("cond_indep_stack", ()))
        self._depth = -min((x.dim for x in frames if x.dim is not None), default=0)

    def _drawn(self, seed: int) -> dict[str, Site]:
        model = handlers.substitute(handlers.seed(self.model, seed), substitute_fn=self._strategy)
        sites: dict[str, Site] = handlers.trace(model).get_trace()
        return sites

    def _starts(self) -> Iterator[tuple[Latents, dict[str, Site]]]:
        """Points that NUTS might start from, unconstrained, each with its trace."""
        for sites in map(self._drawn, range(_MOST_STARTS)):
            own = filter(_is_continuous, sites.values())
            free = {
                x["name"]: distributions.biject_to(x["fn"].support).inv(x["value"]) for x in own
            }
            yield {name: jnp.asarray(np.asarray(x)) for name, x in free.items()}, sites

    def start(self) -> Latents:
        """One at which the density is finite, if there is one."""
        for latents, sites in self._starts():
            if all(np.isfinite(total_of(x)) for x in sites.values() if x["type"] == "sample"):
                return latents
        return latents

    def faulty_start(self) -> Latents:
        """One at which JAX's value or gradient is not finite, if there is one."""
        both = jax.jit(jax.value_and_grad(self.potential))
        for latents, _ in self._starts():
            # JAX may have no reverse mode for it.
            with suppress(TypeError, ValueError), jax.debug_nans(False), jax.debug_infs(False):
                if all(np.isfinite(x).all() for x in jax.tree.leaves(both(latents))):
                    continue
            break
        return latents

    def _energy(self, model: Function, latents: Latents) -> Any:
        model = _DefaultKey(handlers.substitute(model, data=self._fixed))
        if not self._is_enumerated:
            return infer.util.potential_energy(model, (), {}, latents)
        with with_own_handlers():
            from numpyro.contrib.funsor import config_enumerate, enum

            model = enum(config_enumerate(model), -self._depth - 1)
            return infer.util.potential_energy(model, (), {}, latents, enum=True)

    def _recorded(self, latents: Latents, *, wants_sites: bool = False) -> _Recorded:
        found = _Recorded(latents, wants_sites=wants_sites)
        if not self._is_enumerated:
            jax.eval_shape(
                lambda x: self._energy(lambda: called(self.model, self.name, found), x), latents
            )
        return found

    def potential(self, latents: Latents) -> Any:
        if (jaxpr := self._recorded(latents).jaxpr) is not None:
            return _replayed(None, jaxpr, jax.tree.leaves(latents))
        return self._energy(lambda: called(self.model, self.name, _replayed), latents)

    def is_compiled_whole(self, latents: Latents) -> bool:
        """Whether `bind` compiles this very program."""
        return self._recorded(latents).jaxpr is not None

    def sites_by_line(self, latents: Latents) -> dict[Source, str]:
        return self._recorded(latents, wants_sites=True).sites
