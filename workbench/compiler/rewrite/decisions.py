"""A pass declares its decisions once. Config, controls, tuner and log follow from that."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

Choice = bool | int | str
T = TypeVar("T", bound=Choice)

#: In the order that they act. A decision of one can change the sites of those after it.
GROUPS = ("coarsening", "layout", "fusion", "tiling", "codegen")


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
        UNATTACHED[self.name] = self


#: The last decision of each name that is still in use. `Config` looks here only for a name that no
#: pass has, so that a config can be written before its pass is registered.
UNATTACHED: WeakValueDictionary[str, Decision[Any]] = WeakValueDictionary()


def switch(
    name: str, site: str, help: str, group: str = "coarsening", prior: float = 1.0
) -> Decision[bool]:
    """A decision to apply a rewrite or not."""
    return Decision(name, site, (True, False), help, group, prior)
