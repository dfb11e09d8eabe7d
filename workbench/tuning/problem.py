"""What is tuned, and how a candidate for it is compiled."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from workbench.api import launch
from workbench.api.calls import Function, unwrapped
from workbench.api.subject import Executable, Subject
from workbench.compiler.passes.codegen.partitions import with_partitions
from workbench.compiler.passes.lowering.dense import is_all_fused
from workbench.compiler.rewrite.records import Record
from workbench.config import Config
from workbench.diagnostics.timing import Call
from workbench.diagnostics.trace.details import computations
from workbench.tuning.pins import Held, held_in
from workbench.tuning.sites import SETTINGS, key_of, sites_of
from workbench.tuning.space import Settings, Site


class Built(NamedTuple):
    executable: Executable
    #: The settings that had a site, and the sites.
    settings: Settings
    sites: dict[str, Site]
    hlo: str
    code: str
    held: Held

    @property
    def call(self) -> Call:
        return self.executable.call


@dataclass(frozen=True)
class Problem(Subject):
    #: What the user has pinned.
    base: Config

    def config(self, settings: Settings) -> Config:
        own: Any = {key: settings[key] for key in settings.keys() & SETTINGS}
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
        leaves = jax.tree.leaves((self.args, self.kwargs, unwrapped(results)))
        if self.call.numbers or len(jax.tree.leaves((self.staged, results))) != len(leaves):
            return function
        quick, count = launch.Jitted(function, config), len(self.args)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_alike = kwargs.keys() == self.kwargs.keys() and len(args) == count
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
        sites = sites_of(record, self.base, is_fused=is_all_fused(executable.compilation.body))
        kept = settings_in(record, sites, settings)
        # These act after the HLO. The others show in it, if they do anything.
        late = sorted(
            (k, v) for k, v in options.items() if not re.search("hlo_passes|fusion_type", k)
        )
        code = hashlib.blake2b(f"{canonical(hlo)}{late}".encode(), digest_size=8).hexdigest()
        return Built(executable, kept, sites, hlo, code, held_in(record, self.base))


def settings_in(record: Record, sites: dict[str, Site], settings: Settings) -> Settings:
    """Those of `settings` that found a site, and are not its default."""
    # A choice made for every site at once becomes one at each, which the search can then vary.
    made = {key_of(*at): x.value for at, x in record.decisions.items() if x.set_by in settings}
    made |= {name: settings[name] for name in SETTINGS.keys() & sites.keys() & settings.keys()}
    return {key: choice for key, choice in made.items() if choice != sites[key].default}


def canonical(hlo: str) -> str:
    """The computations alone, with their names replaced by numbers."""
    text = re.sub(r"(?m)^(\S+(?: %\S+)?) \(.*\) -> .*$", r"\1", computations(hlo))
    numbers: dict[str, int] = {}
    return re.sub(r"%[\w.-]+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", text)
