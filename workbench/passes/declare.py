"""A pass declares its decisions once. Config, its JSON and the trace all derive from that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from workbench.ir.nodes import Region

if TYPE_CHECKING:
    from workbench.passes.context import Context

Choice = bool | int | str
T = TypeVar("T", bound=Choice)

#: In the order that they act. A decision of one can change the sites of those after it.
GROUPS = ("coarsening", "layout", "fusion", "tiling", "codegen")

DECISIONS: dict[str, Decision[Choice]] = {}


@dataclass(frozen=True)
class Decision(Generic[T]):
    """Something to choose at each site of a kind, such as "loop", "segment" or "program".

    The pass supplies the default at each site. Declaring a decision makes `Config` accept it.
    """

    name: str
    site: str
    choices: tuple[T, ...]
    help: str
    #: The pass of the tuner that searches it: one of `GROUPS`.
    group: str = "coarsening"
    #: How likely a change is to pay, against 1 for the usual. The tuner tries likely ones sooner.
    prior: float = 1.0

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f"a decision's name must be an identifier, not {self.name!r}")
        if self.group not in GROUPS:
            raise ValueError(f"group must be one of {', '.join(GROUPS)}, not {self.group!r}")
        if not self.choices or not all(isinstance(x, bool | int | str) for x in self.choices):
            raise TypeError(f"the choices of {self.name} must be booleans, integers or strings")
        DECISIONS[self.name] = self  # type: ignore[assignment]


def switch(
    name: str, site: str, help: str, group: str = "coarsening", prior: float = 1.0
) -> Decision[bool]:
    """A decision to apply a rewrite or not."""
    return Decision(name, site, (True, False), help, group, prior)


@dataclass(frozen=True)
class Pass:
    """A step of the pipeline. `run` returns a new region, or None if it has nothing to do."""

    name: str
    help: str
    run: Callable[[Region, Context], Region | None]
    decisions: tuple[Decision[Any], ...] = ()
    #: It is left out when phi-calculus is switched off.
    is_phi_calculus: bool = True
