"""Vectorised: what does not recur is done for all iterations at once, outside the loop."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from workbench.compiler.analysis.loop_variables import REDUCTIONS, Role
from workbench.compiler.cost import estimate, memory
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of, may_fail, operands
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import Cost, is_slow
from workbench.compiler.passes.data.summaries.known import Known, with_samples
from workbench.compiler.passes.data.summarise import SUMMARIES
from workbench.compiler.passes.loops.strategies.base import Replacement, Step, legal_modes, looped
from workbench.compiler.passes.loops.transforms.fission import Fission
from workbench.compiler.rewrite import Context, switch
from workbench.compiler.rewrite.records import Listener

VECTORISING = Step(
    "vectorise", "Does maps and reductions all at once, and splits them off recurrences."
)


class _Batched(Replacement):
    step = VECTORISING

    @cached_property
    def on(self) -> Target:
        """With no loop left, only a whole gradient is still a kernel."""
        is_held = self.split[0].core or self.context.is_whole
        return self.context.target_for(self.loop) if is_held else self.context.target

    @abstractmethod
    def _split(self) -> tuple[Fission, list[Op]]:
        """What leaves the loop, and the operations that are then done at once."""

    @cached_property
    def split(self) -> tuple[Fission, list[Op]]:
        return self._split()

    def _outputs(self, *, are_parallel: bool) -> Fission:
        """The reductions and rows that need no recurrence, or else those that do."""
        state = self.state
        reductions = (carry for carry in state.carries if state.roles[carry] in REDUCTIONS)
        return Fission(
            state,
            [c for c in reductions if state.is_parallel(c.next, but=c) == are_parallel],
            [row for _, row in self.loop.writes if state.is_parallel(row) == are_parallel],
        )

    def concerns(self) -> bool:
        return (self.loop.length or 0) > 1 and all(x.type.is_plain for _, x in self.loop.writes)

    def obstacle(self) -> str | None:
        if may_fail(op for op in self.loop.body.walk() if isinstance(op, Branch)):
            return "every iteration would run a while loop or a check that a branch guards"
        return None

    def _quiet(self) -> Context:
        """For a trial, of which the trace says nothing."""
        return replace(self.context, listener=Listener(), applied=set())

    def _per_kernel(self) -> float:
        """What a kernel costs in each iteration, beside its work."""
        is_one = estimate.value_sweep(self.loop, self.on).is_one_kernel(self.on)
        return 0 if is_one else self.on.launch

    def baseline(self) -> Estimate:
        (fission, ops), on = self.split, self.on
        if not fission.core:
            return super().baseline()
        # An inner loop that also feeds the recurrence stays, and would run twice.
        ops = [op for op in ops if not op.regions or op not in self._core]
        launches = estimate.launches(ops, on)
        each = estimate.gradient(ops, on) - launches + launches * bool(self._per_kernel())
        each = max(each - self._idle_seconds(), 0) if on.is_kernel else each
        taped = sum(x.type.nbytes for x in memory.residuals(ops))
        return Estimate(estimate.trip_count(self.loop) * (each + taped * on.byte) + self._left)

    @cached_property
    def _core(self) -> list[Op]:
        """The work of the recurrence itself."""
        return cone(self.loop.body.ops, [carry.next for carry in self.split[0].core])

    @cached_property
    def _left(self) -> float:
        """In a kernel, the recurrence overlaps the rest, so a gain must be clear beside it too."""
        own = estimate.gradient(self._core, self.on) if self.on.is_kernel else 0
        return estimate.trip_count(self.loop) * own

    def _idle_seconds(self) -> float:
        """While an iteration waits for its recurrence, the processor does other work for free."""
        loop, core, on = self.loop, self.split[0].core, self.on
        waiting = estimate.latency(loop, on, core) + estimate.latency(
            loop, on, core, up_to=Cost.CHEAP
        )
        return max(waiting - estimate.gradient(self._core, on), 0)

    def estimate(self) -> Estimate:
        (fission, ops), on, iterations = self.split, self.on, estimate.trip_count(self.loop)
        # What passes between the loop and the rest goes through memory, and so does its cotangent.
        passed = [*fission.ahead, *fission.handed] if fission.core else []
        nbytes = sum((1 + x.active) * x.type.nbytes for x in passed)
        passing = nbytes * on.taping(iterations * nbytes)
        if on.is_kernel:
            # What the loop would have kept in registers is now stored between passes over arrays.
            taped = sum(x.type.nbytes for x in memory.residuals(ops))
            passing += taped * on.taping(iterations * taped)
            passing += 2 * sum(1 + x.active for x in passed) * on.flop * on.vector_length
        passing += sum(1 + x.active for x in passed) * self._per_kernel()
        arms = [
            sorted(estimate.gradient(arm.ops, on, iterations) for arm in op.regions)
            for op in ops
            if isinstance(op, Branch)
        ]
        untaken = sum(seconds for own in arms for seconds in own[:-1])
        seconds = estimate.gradient(ops, on, iterations) + untaken + iterations * passing
        seconds += self._left
        held = memory.at_once(ops, self.loop)
        doubt = "it holds a while loop or a check, for which every iteration would wait"
        return held._replace(
            seconds=seconds + (0 if on.is_kernel else self.context.hand_over(ops, iterations)),
            doubt=doubt if may_fail(ops) else held.doubt,
        )

    def build(self, b: Builder) -> Sequence[Value]:
        return self.split[0].build(b, self.context)


class Vectorised(_Batched):
    switch = switch("vectorise", "loop", "Do the iterations of a map or a reduction all at once.")

    @property
    def is_plainer(self) -> bool:
        return True

    def _split(self) -> tuple[Fission, list[Op]]:
        fission, state = self._outputs(are_parallel=True), self.state
        # A product of exponentials becomes the exponential of a sum, which is taken once.
        products = [c for c in fission.reductions if state.roles[c] is Role.EXP_PRODUCT]
        terms = [x for carry in products for x in state.exponents(carry) or ()]
        terms += [carry.next for carry in fission.reductions if carry not in products]
        return fission, cone(fission.after, [*terms, *fission.rows])

    def estimate(self) -> Estimate:
        """A sum over constant data can then be summarised, which a loop's cannot."""
        whole, (fission, _) = super().estimate(), self.split
        if fission.core or whole.doubt or whole.seconds < self.baseline().seconds:
            return whole
        known, trial = Known(Region([], [], []), self.context), Builder()
        data = with_samples(operands(self.loop), self.context)
        is_over_data = all(known.is_fixed(data.get(x, x)) for x, _ in self.loop.reads)
        if not is_over_data or not any(map(known.has_data, [*self.loop.results, *data.values()])):
            return whole
        quiet, b = self._quiet(), Builder()
        results = fission.build(trial, quiet)
        summarised = SUMMARIES.run(b.finish([], results, b.copy(trial.ops, data)), quiet)
        if summarised is None:
            return whole
        return whole._replace(seconds=estimate.gradient(pruned(summarised).ops, self.on))

    def concerns(self) -> bool:
        roles = {c.entry.name or "?": role.value for c, role in self.state.roles.items()}
        self.context.listener.met(self.loop, roles)
        return super().concerns() and (not self.split[0].core or bool(self.split[0].after))


class Postponed(_Batched):
    switch = switch(
        "postpone", "loop", "After a recurrence, do at once what it does not depend on."
    )

    def _split(self) -> tuple[Fission, list[Op]]:
        fission = self._outputs(are_parallel=False)
        return fission, fission.after

    @cached_property
    def _with_no_tape(self) -> Estimate | None:
        """The whole loop, if it would carry tangents. What is postponed then costs it a tape."""
        if not any(result.active for result in self.loop.results):
            return None
        modes = legal_modes(self.loop, self.context, self.earlier)
        estimates = {name: mode.estimate() for name, mode in modes.items()}
        return estimates["tangents"] if self.context.quickest(estimates) == "tangents" else None

    def baseline(self) -> Estimate:
        return self._with_no_tape or super().baseline()

    def estimate(self) -> Estimate:
        after, trial = super().estimate(), Builder()
        if self._with_no_tape is None:
            return after
        self.split[0].build(trial, self._quiet())
        loops = (op for op in trial.ops if isinstance(op, Loop))
        left = sum(looped(op, self.context, self.earlier).seconds for op in loops)
        return after._replace(seconds=after.seconds - self._left + left)

    def concerns(self) -> bool:
        return super().concerns() and bool(self.split[0].core) and any(map(is_slow, self.split[1]))


class Precomputed(_Batched):
    switch = switch(
        "precompute", "loop", "Before a recurrence, do at once what does not depend on it."
    )

    def _split(self) -> tuple[Fission, list[Op]]:
        state, loop = self.state, self.loop
        nexts = [carry.next for carry in loop.carries if carry not in state.parallel]
        sequential = cone(loop.body.ops, [*nexts, *(row for _, row in loop.writes)])
        early = [op for op in sequential if all(map(state.is_parallel, op.results))]
        made = {result for op in early for result in op.results if state.varies(result)}
        late = [op for op in sequential if not all(map(state.is_parallel, op.results))]
        ahead = [x for x in inputs_of(late) if x in made]
        return Fission(state, ahead=ahead), cone(early, ahead)

    def concerns(self) -> bool:
        return super().concerns() and bool(self.split[0].core) and any(map(is_slow, self.split[1]))
