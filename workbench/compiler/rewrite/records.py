"""What passes report, and the listeners that they report to. No pass reads any of it back."""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sympy import Expr

from workbench.compiler.calculus.rules import Rule
from workbench.compiler.calculus.sides import Side
from workbench.compiler.calculus.swell import Swell
from workbench.compiler.frontend.iterations import PythonLoop
from workbench.compiler.ir.nodes import Loop, Op, Region, Source, Value
from workbench.compiler.rewrite.decisions import Choice, Decision


class Stage(NamedTuple):
    """The program after a pass."""

    name: str
    body: Region


class Rewrite(NamedTuple):
    """One application of a rule. A side with no code is in words, or is a user's own formula."""

    stage: str
    rule: Rule
    site: str
    source: Source | None
    before: Side | Expr | str
    after: Side | Expr | str


class Chosen(NamedTuple):
    decision: Decision[Any]
    site: str
    value: Choice
    default: Choice
    #: Those of the decision's choices that differ at this site.
    choices: tuple[Choice, ...]
    #: About what share of the program's work the site has a bearing on.
    weight: float
    at: Op | None
    #: The key of the config that set it, if one did.
    set_by: str | None
    #: The seconds that the work at the site would take, under each choice that was estimated.
    estimates: Mapping[Any, float]
    #: What else the pass knows of the site, for the tuner's cost model.
    traits: Mapping[str, float]

    @property
    def source(self) -> Source | None:
        return self.at.source if self.at else None


#: What is said of a loop when one of its sweeps is.
IS_KERNEL = "it is compiled to a kernel of the workbench's own"
#: The site of all the loops that stand for none of the program's, such as those of a long sum.
HELPERS = "loop-generated"


class Reason(str):
    """Why a rewrite is not made, with what the user could change."""

    advice: str | None = None

    def advising(self, advice: str | None) -> "Reason":
        self.advice = advice
        return self


@dataclass
class LoopRecord:
    """What became of a loop. `reasons` says, for each rewrite that was declined, why."""

    source: Source | None
    length: int | None
    state: dict[str, str] = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    #: Those for the loop as it was written, before any rewrite gave it variables of its own.
    first_reasons: dict[str, str] = field(default_factory=dict)
    #: It has no sequential part left, other than a fallback or a count of its iterations.
    closed: bool = False


class SegmentRecord(NamedTuple):
    label: str
    site: str
    #: The loop or branch that it is in, if any.
    within: str | None
    ops: list[Op]
    inputs: list[Value]
    outputs: list[Value]
    boundary: str
    swell: Swell
    #: Why it was left to JAX, if it was.
    declined: str | None
    #: The values that it computes and that are used more than once, with how often.
    reuse: list[tuple[Value, int]]
    #: The decisions that would split it, and that would join it to the next, where they can be.
    split: dict[str, Choice] | None
    merge: dict[str, Choice] | None


class Listener:
    """One that keeps nothing, for a compilation that nobody will read about."""

    is_recording = False

    def copy(self) -> "Listener":
        return self

    def staged(self, stage: Stage) -> None: ...
    def decided(self, chosen: Chosen) -> None: ...
    def rewrote(self, rewrite: Rewrite) -> None: ...
    def derived(self, rewrite: Rewrite) -> None: ...
    def cut(self, within: str | None, region: Region) -> None: ...
    def segmented(self, segment: SegmentRecord) -> None: ...
    def noted(self, note: str) -> None: ...
    def met(self, loop: Loop, state: Mapping[str, str] | None = None) -> None: ...
    def did(self, loop: Loop, step: str, *, closed: bool | None = None) -> None: ...
    def declined(self, loop: Loop, decision: str, reason: str | None) -> None: ...
    def forgot(self, site: str) -> None: ...


@dataclass
class Record(Listener):
    """All that a trace is made from."""

    is_recording = True

    stages: list[Stage] = field(default_factory=list)
    decisions: dict[tuple[str, str], Chosen] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    #: The steps from each piece of the final program to its derivative.
    derivatives: list[Rewrite] = field(default_factory=list)
    #: The regions that the segments were cut from, each with its loop if it is a loop's body.
    regions: list[tuple[str | None, Region]] = field(default_factory=list)
    segments: list[SegmentRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    loops: dict[str, LoopRecord] = field(default_factory=dict)
    python_loops: list[PythonLoop] = field(default_factory=list)

    def copy(self) -> "Record":
        copies: Any = {name: copy(x) for name, x in vars(self).items()}
        return Record(**copies | {"loops": deepcopy(self.loops)})

    def staged(self, stage: Stage) -> None:
        self.stages.append(stage)

    def decided(self, chosen: Chosen) -> None:
        """A rewrite that was made stays made, though what it left may be asked about again."""
        key = chosen.decision.name, chosen.site
        if key not in self.decisions or self.decisions[key].value is not True:
            self.decisions[key] = chosen

    def rewrote(self, rewrite: Rewrite) -> None:
        self.rewrites.append(rewrite)

    def derived(self, rewrite: Rewrite) -> None:
        self.derivatives.append(rewrite)

    def cut(self, within: str | None, region: Region) -> None:
        self.regions.append((within, region))

    def segmented(self, segment: SegmentRecord) -> None:
        self.segments.append(segment)

    def noted(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)

    def _loop(self, loop: Loop) -> LoopRecord:
        return self.loops.setdefault(str(loop.site), LoopRecord(loop.source, loop.length))

    def met(self, loop: Loop, state: Mapping[str, str] | None = None) -> None:
        self._loop(loop).state.update(state or {})
        if loop.purpose:
            self.did(loop, loop.purpose)

    def did(self, loop: Loop, step: str, *, closed: bool | None = None) -> None:
        record = self._loop(loop)
        record.steps += [step] * (step not in record.steps)
        record.closed = record.closed if closed is None else closed

    def declined(self, loop: Loop, decision: str, reason: str | None) -> None:
        """With no reason, it is no longer declined."""
        record = self._loop(loop)
        record.reasons.pop(decision, None)
        if reason:
            record.reasons[decision] = reason
            record.first_reasons.setdefault(decision, reason)
        else:
            record.first_reasons.pop(decision, None)

    def forgot(self, site: str) -> None:
        self.loops.pop(site, None)
