"""The set of passes, as a value. Adding a pass gives a new one, or raises and changes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from workbench.compiler.rewrite.decisions import GROUPS, Decision
from workbench.compiler.rewrite.driver import Pass, Phase


class Declared(NamedTuple):
    """What the controls and the tuner know of a pass."""

    name: str
    help: str
    decisions: tuple[Decision[Any], ...]

    @property
    def group(self) -> str:
        return self.decisions[0].group if self.decisions else GROUPS[0]


class Added(NamedTuple):
    """A pass of the user's. It runs once, after the last run of the built-in pass that it names."""

    added: Pass
    after: str


@dataclass(frozen=True)
class Pipeline:
    #: On the value; on its derivative, before JAX transposes that; and on the whole computation.
    value: tuple[Phase, ...]
    derivative: tuple[Phase, ...]
    schedule: tuple[Phase, ...]
    #: On the sweeps that really run, when they are lowered.
    lowering: tuple[Phase, ...]
    #: Decisions that no pass makes: those before the first, and those after the last.
    first: tuple[Declared, ...]
    last: tuple[Declared, ...]
    added: tuple[Added, ...] = ()

    def with_added(self, phases: Sequence[Phase]) -> Iterator[Phase]:
        for phase in phases:
            pairs = [
                (each, [x.added for x in self.added if x.after == each.name])
                for each in phase.passes
            ]
            if phase.repeats:
                yield phase
            yield Phase(tuple(x for own, more in pairs for x in [own] * (not phase.repeats) + more))

    def passes(self, phases: Sequence[Phase]) -> list[Pass]:
        return [each for phase in self.with_added(phases) for each in phase.passes]

    def scheduling_keys(self, keys: Iterable[str]) -> list[str]:
        """Those of a config's keys that set a decision on the whole computation."""
        names = {x.name for each in self.passes(self.schedule) for x in each.decisions}
        return [key for key in keys if key.partition("@")[0] in names]

    @cached_property
    def by_name(self) -> dict[str, Pass]:
        phases = (*self.value, *self.derivative, *self.schedule, *self.lowering)
        return {each.name: each for each in self.passes(phases)}

    @cached_property
    def optional(self) -> list[str]:
        """The passes that a config may switch off."""
        return [name for name, each in self.by_name.items() if not each.is_needed]

    @cached_property
    def declared(self) -> list[Declared]:
        passes = self.by_name.values()
        return [*self.first, *(Declared(x.name, x.help, x.decisions) for x in passes), *self.last]

    @cached_property
    def decisions(self) -> dict[str, Decision[Any]]:
        return {decision.name: decision for each in self.declared for decision in each.decisions}

    def with_pass(self, added: Pass, after: str) -> "Pipeline":
        """It replaces an added pass of the same name."""
        names = [each.name for phase in (*self.value, *self.derivative) for each in phase.passes]
        if after not in names:
            listed = ", ".join(names)
            raise ValueError(f"a pass cannot be added after {after!r}, only after: {listed}")
        others = replace(self, added=tuple(x for x in self.added if x.added.name != added.name))
        if added.name in (*GROUPS, *(each.name for each in others.declared)):
            raise ValueError(f"the name {added.name!r} is taken by a built-in pass")
        for decision in added.decisions:
            if decision.name in others.decisions:
                raise ValueError(f"another pass has declared the decision {decision.name!r}")
        by_name = {x.added.name: x for x in (*self.added, Added(added, after))}
        return replace(self, added=tuple(by_name.values()))

    def without_pass(self, name: str) -> "Pipeline":
        kept = tuple(x for x in self.added if x.added.name != name)
        if len(kept) == len(self.added):
            raise ValueError(f"no pass {name!r} has been added")
        return replace(self, added=kept)
