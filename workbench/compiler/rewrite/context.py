"""The state of one compilation: its settings, its target, and a listener for reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

from sympy import Expr

from workbench.compiler.calculus.rules import Rule
from workbench.compiler.calculus.sides import Side
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.kernels import may_be_kernel
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.keys import Recent
from workbench.compiler.ir.names import at_line
from workbench.compiler.ir.nodes import Loop, Op, Value
from workbench.compiler.ir.sites import Namer
from workbench.compiler.rewrite.decisions import Choice, Decision, T
from workbench.compiler.rewrite.records import Chosen, Listener, Rewrite

#: Estimates are rough, so a plainer choice gives way only to one that takes this share of its time.
_MARGIN = 0.9
_MOST_EVALUATORS = 32
_SWITCHED_OFF = "it is switched off in the config"


class Settings(Protocol):
    """What the compiler needs of `Config`."""

    @property
    def decisions(self) -> Mapping[str, Choice]: ...
    @property
    def phi_calculus(self) -> bool: ...
    @property
    def segment_limit(self) -> int: ...
    @property
    def memory_limit(self) -> int: ...
    @property
    def symbolic_budget(self) -> int: ...
    @property
    def strict(self) -> bool: ...
    def key(self, decision: str, site: str) -> str | None: ...
    def choice(self, decision: str, site: str) -> Choice | None: ...
    def is_set(self, decision: str, site: str) -> bool: ...
    def decides(self, *names: str) -> bool: ...


@dataclass
class Context:
    settings: Settings
    target: Target
    listener: Listener = field(default_factory=Listener)
    namer: Namer = field(default_factory=Namer)
    stage: str = ""
    #: The rewrites that have been made, by decision and site, so that none is undone by another.
    applied: set[tuple[str, str]] = field(default_factory=set)
    #: The segments so far, and their operations, which count against `symbolic_budget`.
    segments: int = 0
    elevated: int = 0
    #: The gradient is all of an executable, which as it stands runs in the calling thread.
    is_inline: bool = False
    #: Its forward and reverse sweeps are lowered together, and so can share a kernel.
    is_whole: bool = False
    #: The sites of the loops that are inside no loop or branch.
    outermost: frozenset[str] = frozenset()
    #: The program has a loop, or had one.
    has_loops: bool = False
    #: The loops that have given way, in whole or in part, to closed forms or operations on arrays.
    replaced: tuple[Loop, ...] = ()
    #: The largest array that a default may make, from what JAX's own gradient would hold.
    allowed_bytes: float = math.inf
    #: The passes that are left out, since they made a larger one.
    undone: tuple[str, ...] = ()
    #: The config was tuned for another size or program, so a choice may have to be fitted to this.
    is_carried: bool = False
    #: While a program still takes its bound data as parameters, a constant for each, by its name.
    samples: Mapping[str | None, Value] = field(default_factory=dict)
    #: A table of distinct rows has a round size, so that other data can use the same code.
    pads_tables: bool = False
    #: The compiled work on data, by its code. Forks share it, and so do other data.
    evaluators: Recent[Callable[..., Any]] = field(default_factory=lambda: Recent(_MOST_EVALUATORS))
    #: Why this lowering may have no kernels of our own, such as that it is for export.
    kernels_obstacle: str | None = None
    #: The keys of the config that have found a site, and what was changed to make one fit.
    used: set[str | None] = field(default_factory=set)
    adjusted: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return self.target.platform

    def has_kernels(self, site: str = "") -> bool:
        """Whether the machine and the config allow a kernel of ours at this site."""
        machine, settings = self.target.machine, self.settings
        choices = settings.choice("kernel", site), settings.choice("use_pass", "kernels")
        is_on = settings.phi_calculus and False not in choices
        # CUDA kernels are not a default.
        is_on &= self.backend == "cpu" or choices[0] is True
        return bool(is_on and machine and not machine.obstacle)

    @property
    def fuses_arrays(self) -> bool:
        """Whether they allow one for code with no loop."""
        return self.target.fuses_arrays and self.has_kernels()

    def target_for(self, loop: Loop) -> Target:
        """The rates at which a loop is expected to run: in a kernel of ours, or else XLA's."""
        is_kernel = self.has_kernels(loop.site) and may_be_kernel(loop)
        return self.target.in_kernels if is_kernel else self.target

    @property
    def is_one_kernel(self) -> bool:
        """Whether the gradient is expected to be one kernel, in place of loops that it had."""
        is_possible = self.is_whole and self.target.fuses_arrays
        return is_possible and any(self.target_for(x).is_kernel for x in self.replaced)

    def fork(self, settings: Settings) -> "Context":
        """A copy, to go on with under other settings."""
        return replace(
            self,
            settings=settings,
            listener=self.listener.copy(),
            namer=self.namer.copy(),
            applied=set(self.applied),
            used=set(self.used),
            adjusted=list(self.adjusted),
        )

    def decide(
        self,
        decision: Decision[T],
        site: str,
        default: T,
        *,
        choices: Sequence[T] | None = None,
        weight: float = 1.0,
        at: Op | None = None,
        estimates: Mapping[T, float] | None = None,
        traits: Mapping[str, float] | None = None,
    ) -> T:
        """The user's choice at this site, or else `default`. It is shown at the line of `at`."""
        choice = self.settings.choice(decision.name, site)
        chosen = default if choice is None else cast(T, choice)
        offered = tuple(decision.choices if choices is None else choices)
        self.used.add(key := self.settings.key(decision.name, site))
        known = estimates or {}, traits or {}
        self.listener.decided(
            Chosen(decision, site, chosen, default, offered, weight, at, key, *known)
        )
        return chosen

    def quickest(self, estimates: Mapping[T, Estimate]) -> T:
        """The quickest that fits in memory, or else the smallest. The plainest comes first."""
        sure = [x for x, own in estimates.items() if own.doubt is None]
        fitting = [x for x in sure if estimates[x].nbytes <= self.settings.memory_limit]
        if not fitting:
            return min(sure, key=lambda x: estimates[x].nbytes)
        best = min(fitting, key=lambda x: estimates[x].seconds)
        is_clear = estimates[best].seconds < _MARGIN * estimates[fitting[0]].seconds
        return best if is_clear else fitting[0]

    def choose(
        self, decision: Decision[T], site: str, estimates: Mapping[T, Estimate], at: Op
    ) -> T:
        """Decide among the choices that are legal, of which the default is the `quickest`."""
        return self.decide(
            decision,
            site,
            self.quickest(estimates),
            choices=[x for x in decision.choices if x in estimates],
            at=at,
            estimates={x: own.seconds for x, own in estimates.items()},
        )

    def weigh(
        self,
        decision: Decision[bool],
        op: Op,
        old: Estimate,
        new: Estimate,
        site: str = "",
        is_plainer: bool = False,
    ) -> bool:
        """Decide on a rewrite by the estimates without it and with it, and say why if it loses."""
        estimates = {True: new, False: old} if is_plainer else {False: old, True: new}
        if approved := self.choose(decision, site or op.site, estimates, op):
            # A `Site` would keep the program alive, and with it any data that are constants.
            self.applied.add((decision.name, str(site or op.site)))
            reason = None
        elif self.quickest(estimates):
            reason = _SWITCHED_OFF
        elif new.nbytes > self.settings.memory_limit:
            reason = f"it would need about {new.nbytes / 2**20:,.0f} MiB"
        else:
            ratio = new.seconds / max(old.seconds, 1e-12)
            how = f"take {ratio:,.1f} times as long" if ratio > 1.15 else "save little or nothing"
            reason = new.doubt or f"the cost model expects that to {how}"
        self.decline(decision, op, reason)
        return approved

    def approve(self, decision: Decision[bool], loop: Loop, objection: str | None) -> bool:
        """For a user's pass, which may have no estimates. The default is yes, if no `objection`."""
        approved = self.decide(decision, loop.site, objection is None, at=loop)
        self.decline(decision, loop, None if approved else objection or _SWITCHED_OFF)
        return approved

    def decline(self, decision: Decision[Any], op: Op, reason: str | None) -> None:
        """Say why a rewrite is not made, or with None that it now is. The trace lists a loop's."""
        if isinstance(op, Loop):
            self.listener.declined(op, decision.name, reason)

    def note(self, what: str, op: Op, outcome: str) -> None:
        """Say what became of something that is not a loop, and where it is."""
        self.listener.noted(f"the {what}{at_line(op.source)} {outcome}")

    def did(self, loop: Loop, step: str, *, closed: bool | None = None) -> None:
        """Say what became of a loop, and whether it now has no sequential part."""
        self.listener.did(loop, step, closed=closed)

    def hand_over(self, ops: Sequence[Op], rows: int) -> float:
        """What the call would cost on top, if these operations were done for `rows` at once."""
        grows = self.is_inline and rows * estimate.elements(ops) >= self.target.inline_operations
        return self.target.hand_over * grows

    def rewrote(
        self,
        rule: Rule,
        op: Op,
        before: Side | Expr | str,
        after: Side | Expr | str,
        *,
        site: str | None = None,
    ) -> None:
        where = site or (op.site if op.regions else "")
        self.listener.rewrote(Rewrite(self.stage, rule, where, op.source, before, after))
