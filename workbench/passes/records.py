"""What passes report. Formulas stay expressions until someone reads the trace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sympy import Expr

from workbench.calculus.rules import Rule
from workbench.ir.nodes import Op, Source, Value
from workbench.passes.declare import Choice


class Rewrite(NamedTuple):
    """One application of a rule. A side that has no formula is described in words."""

    stage: str
    rule: Rule
    site: str
    source: Source | None
    before: Expr | str
    after: Expr | str
    origins: Mapping[Expr, Value] | None


class Chosen(NamedTuple):
    value: Choice
    default: Choice
    #: Those of the decision's choices that differ at this site.
    choices: tuple[Choice, ...]
    #: About what share of the program's work the site has a bearing on.
    weight: float
    source: Source | None


@dataclass
class LoopRecord:
    """What became of a loop. `reasons` says, for each rewrite that was declined, why."""

    source: Source | None
    length: int | None
    state: dict[str, str] = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    #: It has no sequential part left, other than a fallback or a count of its trips.
    closed: bool = False


class Size(NamedTuple):
    """An expression written out as a tree, held as a DAG, and computed."""

    tree: int
    dag: int
    operations: int


class Swell(NamedTuple):
    primal_before: Size
    primal_after: Size
    derivative_before: Size
    derivative_after: Size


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
