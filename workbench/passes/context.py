"""The state of one compilation: the user's settings going in, and the record coming out."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

from sympy import Expr

from workbench.calculus.rules import Rule
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.passes.declare import Choice, Decision, T
from workbench.passes.records import Chosen, LoopRecord, Rewrite, SegmentRecord


class Settings(Protocol):
    """What passes need of `Config`."""

    @property
    def phi_calculus(self) -> bool: ...
    @property
    def segment_limit(self) -> int: ...
    @property
    def memory_limit(self) -> int: ...
    @property
    def symbolic_budget(self) -> int: ...
    def choice(self, decision: str, site: str) -> Choice | None: ...
    def is_set(self, decision: str, site: str) -> bool: ...


@dataclass
class Context:
    settings: Settings
    backend: str
    stage: str = ""
    rewrites: list[Rewrite] = field(default_factory=list)
    decisions: dict[tuple[str, str], Chosen] = field(default_factory=dict)
    loops: dict[str, LoopRecord] = field(default_factory=dict)
    segments: list[SegmentRecord] = field(default_factory=list)
    #: The regions that the segments were cut from, each with its loop if it is a loop's body.
    segmented: list[tuple[str | None, Region]] = field(default_factory=list)
    #: Operations elevated to SymPy so far, against `symbolic_budget`.
    elevated: int = 0
    #: The whole gradient is quicker as it stands than a hand-over to XLA's threads would be.
    is_brief: bool = False
    notes: list[str] = field(default_factory=list)

    def fork(self, settings: Settings) -> "Context":
        """A copy of the record so far, to go on with under other settings."""
        records = {name: x for name, x in vars(self).items() if isinstance(x, list | dict)}
        copies: Any = {name: x.copy() for name, x in records.items()}
        return replace(self, settings=settings, **copies | {"loops": deepcopy(self.loops)})

    def decide(
        self,
        decision: Decision[T],
        site: str,
        default: T,
        *,
        choices: Sequence[T] | None = None,
        weight: float = 1.0,
        at: Op | None = None,
    ) -> T:
        """The user's choice at this site, or else `default`. It is shown at the line of `at`."""
        choice = self.settings.choice(decision.name, site)
        chosen = default if choice is None else cast(T, choice)
        offered = tuple(decision.choices if choices is None else choices)
        self.decisions[decision.name, site] = Chosen(
            chosen, default, offered, weight, at.source if at else None
        )
        return chosen

    def approve(self, decision: Decision[bool], loop: Loop, objection: str | None) -> bool:
        """Decide on a rewrite of a loop. The default is yes, unless there is an `objection`."""
        approved = self.decide(decision, loop.site, objection is None, at=loop)
        if approved:
            self.loop(loop).reasons.pop(decision.name, None)
        else:
            self.decline(decision, loop, objection or "it is switched off in the config")
        return approved

    def decline(self, decision: Decision[bool], loop: Loop, reason: str) -> None:
        self.loop(loop).reasons[decision.name] = reason

    def loop(self, loop: Loop) -> LoopRecord:
        return self.loops.setdefault(loop.site, LoopRecord(loop.source, loop.length))

    def did(self, loop: Loop, step: str) -> None:
        if step not in self.loop(loop).steps:
            self.loop(loop).steps.append(step)

    def rewrote(
        self,
        rule: Rule,
        op: Op,
        before: Expr | str,
        after: Expr | str,
        *,
        site: str | None = None,
        origins: Mapping[Expr, Value] | None = None,
    ) -> None:
        where = site or getattr(op, "site", "")
        self.rewrites.append(Rewrite(self.stage, rule, where, op.source, before, after, origins))
