"""How large each step of a derivation is, as it stands and with the earlier ones put in."""

from typing import Any, NamedTuple

from sympy import Symbol

from workbench.diagnostics.formulas.steps import Step, Steps
from workbench.diagnostics.formulas.terms import Binder, Element, parts_of, size

#: JSON's numbers are exact up to about here.
_LARGEST = 10**15


class Sizes(NamedTuple):
    """A recurrence's value counts as one node."""

    shown: int
    tree: int
    dag: int


def sizes_of(steps: Steps) -> dict[Step, Sizes]:
    found, meanings = dict[Step, Sizes](), dict[Symbol, tuple[int, set[Any]]]()

    def walk(x: Any, nodes: set[Any]) -> Any:
        if isinstance(x, Symbol | Element):
            tree, own = meanings.get(parts_of(x)[0], (size(x), {x}))
            nodes |= own
            return tree
        nodes.add(x)
        return 1 + sum(walk(own, nodes) for own in x.args[: 1 if isinstance(x, Binder) else None])

    for step in steps:
        tree = min(walk(step.right, nodes := set[Any]()), _LARGEST)
        found[step] = Sizes(size(step.right), tree, len(nodes))
        if step.role in ("definition", "closed"):
            meanings[step.symbol] = tree, nodes
    return found
