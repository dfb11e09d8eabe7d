"""The passes, in the order that they run, and those that the user adds."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from workbench.coarsening.branches import BRANCHES
from workbench.coarsening.detach import DETACHING
from workbench.coarsening.loops.close import CLOSING
from workbench.coarsening.loops.general import GENERAL_LOOPS
from workbench.coarsening.loops.hoist import HOISTING
from workbench.coarsening.loops.indexing import INDEXING
from workbench.coarsening.loops.scalars import SCALARISATION
from workbench.coarsening.loops.sink import SINKING
from workbench.coarsening.loops.tidy import TIDY
from workbench.coarsening.loops.vectorise import VECTORISATION
from workbench.coarsening.neighbours import NEIGHBOURS
from workbench.coarsening.reroll import REROLLING
from workbench.coarsening.segments import SEGMENTS
from workbench.coarsening.shield import SHIELD_PRODUCTS, SHIELD_SINGULARITIES
from workbench.coarsening.stable import STABLE_FORMS
from workbench.coarsening.sums import SUMS
from workbench.ir.builder import rewritten
from workbench.passes import DECISIONS, GROUPS, Decision, Pass
from workbench.passes.declare import switch
from workbench.xla.forms import FORMS
from workbench.xla.fusion import FUSION, SINES
from workbench.xla.kernels import KERNELS
from workbench.xla.lanes import LANES
from workbench.xla.layout import LAYOUT
from workbench.xla.options import FLAGS
from workbench.xla.partitions import PARTITIONS
from workbench.xla.tiling import TILING

COARSEN = switch("coarsen", "program", "Rewrite the program, or hand it to JAX as it is.", prior=3)

#: Any pass that copies the program does this. Here it is done alone, so that the trace credits it.
SHARING = Pass(
    "share",
    "Computes what is repeated once, and folds constants.",
    lambda region, _: rewritten(region),
    is_phi_calculus=False,
)

_SIMPLIFY_LOOPS = (TIDY, INDEXING, VECTORISATION, SINKING, TIDY, HOISTING)

#: These make the value cheaper too. The loop rules run three times: closing a nest leaves new
#: loops for its inner levels, and splitting an array into scalars can uncouple its elements.
VALUE_PASSES: tuple[Pass, ...] = (
    DETACHING,
    REROLLING,
    SHARING,
    STABLE_FORMS,
    BRANCHES,
    SHIELD_SINGULARITIES,
    *_SIMPLIFY_LOOPS,
    CLOSING,
    *_SIMPLIFY_LOOPS,
    CLOSING,
    SCALARISATION,
    *_SIMPLIFY_LOOPS,
    CLOSING,
    SUMS,
    NEIGHBOURS,
    FORMS,
)

DERIVATIVE_PASSES: tuple[Pass, ...] = (
    SHIELD_PRODUCTS,
    GENERAL_LOOPS,
    SEGMENTS,
    LANES,
    SINES,
    KERNELS,
)

#: These work on the whole computation, once it is differentiated. By default they change nothing.
SCHEDULING_PASSES: tuple[Pass, ...] = (LAYOUT, FUSION, TILING)

_BUILT_IN = (*VALUE_PASSES, *DERIVATIVE_PASSES, *SCHEDULING_PASSES)


class Added(NamedTuple):
    """A pass of the user's. It runs after the last run of the built-in pass that it names."""

    added: Pass
    after: str


ADDED: dict[str, Added] = {}


class Declared(NamedTuple):
    """What the controls and the tuner know of a pass."""

    name: str
    help: str
    decisions: tuple[Decision[Any], ...]

    @property
    def group(self) -> str:
        return self.decisions[0].group if self.decisions else GROUPS[0]


PROGRAM = Declared(
    "program", "Whether, and within what limits, the program is coarsened.", (COARSEN,)
)
IN_XLA = (
    Declared("partitions", "Splits XLA's kernels over threads.", (PARTITIONS,)),
    Declared("XLA options", "Sets XLA's own options.", tuple(flag.decision for flag in FLAGS)),
)


def with_added(passes: Iterable[Pass]) -> list[Pass]:
    ordered: list[Pass] = []
    waiting = list(ADDED.values())
    for each in reversed(list(passes)):
        ordered[:0] = [each, *(added for added, after in waiting if after == each.name)]
        waiting = [x for x in waiting if x.after != each.name]
    return ordered


def declared() -> list[Declared]:
    passes = dict.fromkeys(with_added(_BUILT_IN))
    return [PROGRAM, *(Declared(x.name, x.help, x.decisions) for x in passes), *IN_XLA]


def register(added: Pass, after: str = VALUE_PASSES[-1].name) -> Pass:
    """Add a pass to every later compilation. It replaces an added pass of the same name."""
    names = dict.fromkeys(each.name for each in (*VALUE_PASSES, *DERIVATIVE_PASSES))
    if after not in names:
        raise ValueError(f"a pass cannot be added after {after!r}, only after: {', '.join(names)}")
    others = [x for x in declared() if x.name != added.name or x.name not in ADDED]
    if added.name in (*GROUPS, *(each.name for each in others)):
        raise ValueError(f"the name {added.name!r} is taken by a built-in pass")
    taken = {decision.name: decision for each in others for decision in each.decisions}
    for decision in added.decisions:
        if decision.name in taken:
            DECISIONS[decision.name] = taken[decision.name]
            raise ValueError(f"another pass has declared the decision {decision.name!r}")
    DECISIONS.update({decision.name: decision for decision in added.decisions})
    ADDED[added.name] = Added(added, after)
    return added


def unregister(name: str) -> None:
    """Take an added pass out again."""
    if name not in ADDED:
        raise ValueError(f"no pass {name!r} has been added")
    for decision in ADDED.pop(name).added.decisions:
        del DECISIONS[decision.name]
