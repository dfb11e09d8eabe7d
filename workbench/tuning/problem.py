"""What is tuned, and how a candidate for it is compiled."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from workbench.api.calls import unwrapped
from workbench.api.subject import Executable, Subject
from workbench.api.transforms import Function
from workbench.config import Config
from workbench.driver.records import Record
from workbench.experiments.timing import Call
from workbench.ir import sites as named
from workbench.pipeline import launch
from workbench.trace.details import computations
from workbench.tuning.space import Settings, Site
from workbench.xla.partitions import with_partitions

#: The settings of `Config` that are searched as if they were decisions.
_SETTINGS = {"segment_limit": (8, 40, 200, 1000, 5000)}


class Built(NamedTuple):
    executable: Executable
    #: The settings that had a site, and the sites.
    settings: Settings
    sites: dict[str, Site]
    hlo: str
    code: str

    @property
    def call(self) -> Call:
        return self.executable.call


@dataclass(frozen=True)
class Problem(Subject):
    #: What the user has pinned.
    base: Config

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

    def compiled_function(self, config: Config) -> Function:
        """Where every leaf is traced, a `jit` around it skips the sorting of them in each call."""
        function, traced = self.function(config), self.traced
        if self.pure.args is not self.args:
            return function
        results = jax.tree.unflatten(traced.results, [0] * traced.results.num_leaves)
        leaves = jax.tree.leaves((self.args, unwrapped(results)))
        if self.call.numbers or len(jax.tree.leaves((self.staged, results))) != len(leaves):
            return function
        quick, count = launch.Jitted(function, config), len(self.args)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_alike = not kwargs and len(args) == count
            return (quick if is_alike else function)(*args, **kwargs)

        return call

    def build(self, settings: Settings) -> Built:
        config = replace(self.config(settings), strict=True)
        executable = self.compiled(config, every_site=True)
        assert executable.compilation is not None and executable.options is not None
        context, options = executable.compilation.context, executable.options
        hlo = executable.compiled.as_text()
        if not config.decides("partitions"):
            with_partitions(context, hlo)
        record = executable.compilation.record
        sites = _sites(record, self.base)
        # A choice made for every site at once becomes one at each, which the search can then vary.
        made = {_key(*at): x.value for at, x in record.decisions.items() if x.set_by in settings}
        made |= {name: settings[name] for name in _SETTINGS.keys() & sites.keys() & settings.keys()}
        kept = {key: choice for key, choice in made.items() if choice != sites[key].default}
        # These act after the HLO. The others show in it, if they do anything.
        late = sorted(
            (k, v) for k, v in options.items() if not re.search("hlo_passes|fusion_type", k)
        )
        code = hashlib.blake2b(f"{canonical(hlo)}{late}".encode(), digest_size=8).hexdigest()
        return Built(executable, kept, sites, hlo, code)


def _key(decision: str, site: str) -> str:
    return decision if site == "program" else f"{decision}@{site}"


def _sites(record: Record, base: Config) -> dict[str, Site]:
    """A decision with many sites is no likelier to pay than one with a few."""
    totals: dict[str, float] = {}
    for (name, _), chosen in record.decisions.items():
        totals[name] = totals.get(name, 0) + chosen.weight * (len(chosen.choices) > 1)
    sites = {}
    for (name, site), chosen in record.decisions.items():
        decision = chosen.decision
        weight = decision.prior * chosen.weight / max(1, totals[name]) ** 0.5
        former = _key(name, site.former()) if isinstance(site, named.Site) else None
        sites[_key(name, site)] = Site(
            decision.group, chosen.default, chosen.choices, weight, former
        )
    for name, choices in _SETTINGS.items() if record.segments else ():
        sites[name] = Site("coarsening", getattr(base, name), choices, 0.7)
    return sites


def canonical(hlo: str) -> str:
    """The computations alone, with their names replaced by numbers."""
    text = re.sub(r"(?m)^(\S+(?: %\S+)?) \(.*\) -> .*$", r"\1", computations(hlo))
    numbers: dict[str, int] = {}
    return re.sub(r"%[\w.-]+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", text)
