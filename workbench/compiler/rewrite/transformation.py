"""The interface of every rewrite that is not a pattern: an obstacle, an estimate and a build."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.rewrite.context import Context
from workbench.compiler.rewrite.decisions import Decision


@dataclass(eq=False)
class Transformation(ABC):
    """A rewrite at `op`. A config can overrule its estimate, and never its obstacle."""

    switch: ClassVar[Decision[bool]]
    op: Op
    context: Context

    @property
    def site(self) -> str:
        return self.op.site

    @property
    def is_plainer(self) -> bool:
        """Whether it is the default where it is about as quick as the code that it replaces."""
        return False

    def concerns(self) -> bool:
        """Whether `op` has anything of the kind that it works on. If not, nothing is said."""
        return True

    def obstacle(self) -> str | None:
        """Why it would be wrong or cannot be built, whatever the config says; or None."""
        return None

    @abstractmethod
    def baseline(self) -> Estimate:
        """The time and memory, as things are, of the work that `estimate` is for."""

    @abstractmethod
    def estimate(self) -> Estimate:
        """The time and memory with the rewrite. It is asked only if there is no obstacle."""

    @abstractmethod
    def build(self, b: Builder) -> Sequence[Value]:
        """Append the new code, and return what stands for the results of the old."""

    def report(self, obstacle: str) -> None:
        self.context.decline(self.switch, self.op, obstacle)

    def is_chosen(self) -> bool:
        """Whether it is legal, and pays or is asked for by the config."""
        if not self.concerns():
            return False
        if (obstacle := self.obstacle()) is not None:
            self.report(obstacle)
            return False
        old, new = self.baseline(), self.estimate()
        return self.context.weigh(self.switch, self.op, old, new, self.site, self.is_plainer)

    def if_chosen(self, b: Builder) -> Sequence[Value] | None:
        return self.build(b) if self.is_chosen() else None
