"""What is tuned, and how a candidate for it is compiled."""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from workbench.passes import DECISIONS, Context
from workbench.pipeline import launch
from workbench.pipeline.calls import Traced, trace, unwrapped, wrapped
from workbench.pipeline.compilation import observed
from workbench.pipeline.config import Config
from workbench.pipeline.transforms import (
    Argnums,
    Function,
    coarsen,
    differentiated_positions,
    value_and_grad,
    wrapped_call,
)
from workbench.tuning.space import Settings, Site, decision_of
from workbench.xla.partitions import with_partitions

#: The settings of `Config` that are searched as if they were decisions.
_SETTINGS = {"segment_limit": (8, 40, 200, 1000, 5000)}


class Built(NamedTuple):
    call: Callable[[], Any]
    #: The settings that had a site, and the sites.
    settings: Settings
    sites: dict[str, Site]
    hlo: str
    code: str
    compile_s: float
    temp_bytes: int | None


@dataclass(frozen=True)
class Problem:
    f: Function
    args: tuple[Any, ...]
    #: None if `f` is tuned as it is.
    argnums: Argnums | None
    #: What the user has pinned.
    base: Config
    has_aux: bool = False

    @property
    def start(self) -> Settings:
        """A function that is not differentiated starts as `jax.jit` would run it."""
        return (
            {"coarsen": False} if self.argnums is None and not self.base.decides("coarsen") else {}
        )

    def config(self, settings: Settings) -> Config:
        own: Any = {key: settings[key] for key in settings.keys() & _SETTINGS}
        decisions = {key: choice for key, choice in settings.items() if key not in own}
        return replace(
            self.base, **own, decisions={**self.base.decisions, **decisions}, program=None
        )

    def function(self, config: Config) -> Function:
        if self.argnums is None:
            return coarsen(self.f, config=config)
        return value_and_grad(self.f, self.argnums, self.has_aux, config=config)

    def baseline(self) -> Function:
        if self.argnums is None:
            return self.f
        return jax.value_and_grad(self.f, self.argnums, self.has_aux)

    def compiled_function(self, config: Config) -> Function:
        """Where every leaf is traced, a `jit` around it skips the sorting of them in each call."""
        function, (traced, call) = self.function(config), self.traced
        results = jax.tree.unflatten(traced.results, [0] * traced.results.num_leaves)
        both = call, results
        if len(jax.tree.leaves(both)) != len(jax.tree.leaves(unwrapped(both))):
            return function
        quick, count = launch.jitted(function, config), len(self.args)
        return lambda *args, **kwargs: (function if kwargs or len(args) != count else quick)(
            *args, **kwargs
        )

    @cached_property
    def traced(self) -> tuple[Traced, Any]:
        """The function, and its wrapped arguments. Floats are static only if it needs them so."""
        numbers = () if self.argnums is None else self.argnums
        positions = differentiated_positions(numbers, self.args)
        with suppress(Exception):
            call = wrapped_call(self.args, {}, positions, numbers_too=False)[0]
            return trace(self.f, call, {}), call
        call = wrapped_call(self.args, {}, positions, numbers_too=True)[0]
        return trace(self.f, call, {}), call

    def fingerprint(self) -> str:
        return self.traced[0].fingerprint

    @cached_property
    def _arguments(self) -> Any:
        return jax.device_put(self.traced[1])

    def lowered(self, function: Function) -> tuple[Any, list[Any]]:
        """`function` at the arguments, as a function of the traced ones; and those."""
        leaves, tree = jax.tree.flatten(self._arguments)

        def tuned(*leaves: Any) -> Any:
            return wrapped(function(*unwrapped(jax.tree.unflatten(tree, leaves))))

        return jax.jit(tuned).lower(*leaves), leaves

    def build(self, settings: Settings) -> Built:
        start, config = time.perf_counter(), replace(self.config(settings), strict=True)
        with observed() as compilations:
            lowered, leaves = self.lowered(self.function(config))
        context = (
            compilations[0].context if compilations else Context(config, jax.default_backend())
        )
        options = launch.options_for(config, context, offers=True)
        executable = launch.compiled_with(lowered, config, context, options)
        hlo, took = executable.as_text(), time.perf_counter() - start
        if not config.decides("partitions"):
            with_partitions(context, hlo)
        sites, memory = _sites(context, self.base), executable.memory_analysis()
        # A choice made for every site at once becomes one at each, which the search can then vary.
        made = {_key(*where): chosen.value for where, chosen in context.decisions.items()}
        made |= {name: getattr(config, name) for name in _SETTINGS.keys() & sites.keys()}
        kept = {
            key: choice
            for key, choice in made.items()
            if choice != sites[key].default and (key in settings or decision_of(key) in settings)
        }
        # These act after the HLO. The others show in it, if they do anything.
        late = sorted(
            (k, v) for k, v in options.items() if not re.search("hlo_passes|fusion_type", k)
        )
        code = hashlib.blake2b(f"{canonical(hlo)}{late}".encode(), digest_size=8).hexdigest()
        call = partial(executable, *leaves)
        return Built(
            call, kept, sites, hlo, code, took, memory.temp_size_in_bytes if memory else None
        )


def _key(decision: str, site: str) -> str:
    return decision if site == "program" else f"{decision}@{site}"


def _sites(context: Context, base: Config) -> dict[str, Site]:
    """A decision with many sites is no likelier to pay than one with a few."""
    totals: dict[str, float] = {}
    for (name, _), chosen in context.decisions.items():
        totals[name] = totals.get(name, 0) + chosen.weight * (len(chosen.choices) > 1)
    sites = {}
    for (name, site), chosen in context.decisions.items():
        decision = DECISIONS[name]
        weight = decision.prior * chosen.weight / max(1, totals[name]) ** 0.5
        sites[_key(name, site)] = Site(decision.group, chosen.default, chosen.choices, weight)
    for name, choices in _SETTINGS.items() if context.segments else ():
        sites[name] = Site("coarsening", getattr(base, name), choices, 0.7)
    return sites


def canonical(hlo: str) -> str:
    """The computations alone, with their names replaced by numbers."""
    text = re.sub(
        r", metadata=\{[^}]*\}", "", hlo[max(hlo.find("\n%"), 0) or hlo.find("\nENTRY") :]
    )
    text = re.sub(r"(?m)^(\S+(?: %\S+)?) \(.*\) -> .*$", r"\1", text)
    numbers: dict[str, int] = {}
    return re.sub(r"%[\w.-]+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", text)
