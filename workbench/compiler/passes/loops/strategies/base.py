"""What a loop strategy is. Whether it is legal and whether it pays are separate questions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.rewrite import Context, Decision, Transformation


class Step(NamedTuple):
    """A pass that tries some replacements on each loop. `passes/order.py` gives its place."""

    name: str
    help: str
    #: What it then does to a region that it has changed.
    finish: Callable[[Region, Context], Region] = lambda region, _: region


class Strategy(ABC):
    """One way to run or differentiate `loop`, which comes after the `earlier` operations."""

    def __init__(self, loop: Loop, context: Context, earlier: Sequence[Op]) -> None:
        self.loop, self.context, self.earlier = loop, context, earlier

    @cached_property
    def on(self) -> Target:
        """The rates at which what it builds will run."""
        return self.context.target_for(self.loop)

    @cached_property
    def state(self) -> State:
        return State(self.loop)

    @property
    def is_outermost(self) -> bool:
        return self.loop.site in self.context.outermost

    def obstacle(self) -> str | None:
        """Why it would be wrong or cannot be built, whatever the config says; or None."""
        return None

    @abstractmethod
    def estimate(self) -> Estimate:
        """The time and memory of the value and gradient. It is asked only if it is legal."""

    @abstractmethod
    def build(self, b: Builder) -> Sequence[Value]:
        """Append it, and return what stands for the loop's results."""


class Mode(Strategy):
    """A way to differentiate a loop that stays one. The decision `mode` picks one by its name."""

    found: ClassVar[list[type["Mode"]]] = []
    name: ClassVar[str]
    #: Of two that are about as quick, the one of lower rank is the default.
    rank: ClassVar[int] = 9
    #: Further decisions that it makes as it builds.
    decisions: ClassVar[tuple[Decision[Any], ...]] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Mode.found.append(cls)


class Replacement(Strategy, Transformation):
    """A way to run a loop, in whole or part, as something else. Its `switch` turns it on or off."""

    found: ClassVar[list[type["Replacement"]]] = []
    #: The pass that tries it. Strategies that share one are tried in the order of their classes.
    step: ClassVar[Step]
    is_outermost_first: ClassVar[bool] = False
    #: It changes only how the loop holds or computes its values, and removes none of its work.
    keeps_loop: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "switch" in vars(cls):
            Replacement.found.append(cls)

    def __init__(self, loop: Loop, context: Context, earlier: Sequence[Op]) -> None:
        super().__init__(loop, context, earlier)
        self.op = loop

    @cached_property
    def on(self) -> Target:
        """On a GPU, the code that replaces a loop is XLA's even where the loop is a kernel."""
        is_in_kernel = self.keeps_loop or self.context.target.fuses_arrays
        return self.context.target_for(self.loop) if is_in_kernel else self.context.target

    def baseline(self) -> Estimate:
        return looped(self.loop, self.context, self.earlier)

    def is_chosen(self) -> bool:
        if (is_chosen := super().is_chosen()) and not self.keeps_loop:
            self.context.replaced += (self.loop,)
        return is_chosen


def legal_modes(loop: Loop, context: Context, earlier: Sequence[Op]) -> dict[str, Mode]:
    modes = (mode(loop, context, earlier) for mode in sorted(Mode.found, key=lambda x: x.rank))
    return {mode.name: mode for mode in modes if mode.obstacle() is None}


def looped(loop: Loop, context: Context, earlier: Sequence[Op] = ()) -> Estimate:
    """A loop's value and gradient, in its default mode."""
    if not any(result.active for result in loop.results):
        on = context.target_for(loop)
        return Estimate(estimate.value_sweep(loop, on).seconds(on))
    modes = legal_modes(loop, context, earlier)
    estimates = {name: mode.estimate() for name, mode in modes.items()}
    return estimates[context.quickest(estimates)]
