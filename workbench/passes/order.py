"""The passes, in the order that they run, and the pipeline that new compilations use."""

from collections.abc import Iterator

from workbench.driver import Pass, Phase, switch
from workbench.driver.decisions import UNATTACHED
from workbench.driver.passes import USE_PASS
from workbench.driver.pipeline import Declared, Pipeline
from workbench.ir.builder import rewritten
from workbench.passes.data.distinct import DISTINCT_ROWS
from workbench.passes.data.evaluate import EVALUATION
from workbench.passes.data.summarise import summaries
from workbench.passes.derivative.blocked_sums import BLOCKED_SUMS
from workbench.passes.derivative.fences import FENCES
from workbench.passes.derivative.segments import SEGMENTS
from workbench.passes.loops.choose import GENERAL_LOOPS, passes_after
from workbench.passes.loops.counting import COUNTING
from workbench.passes.loops.guards import GUARDS
from workbench.passes.loops.hoist import HOISTING
from workbench.passes.loops.indexing import INDEXING
from workbench.passes.loops.invariants import INVARIANTS
from workbench.passes.loops.keys import KEYS
from workbench.passes.loops.scalars import SCALARISATION
from workbench.passes.loops.sink import SINKING
from workbench.passes.loops.tables import TABLES
from workbench.passes.loops.unused import UNUSED_VALUES
from workbench.passes.lowering.errors import ERRORS
from workbench.passes.lowering.kernels import KERNELS
from workbench.passes.lowering.products import PRODUCTS_AFTER, PRODUCTS_BEFORE
from workbench.passes.lowering.sparse import SPARSE_UPDATES
from workbench.passes.lowering.weights import WEIGHTS
from workbench.passes.lowering.write_out import SMALL_ALGEBRA
from workbench.passes.schedule.convolutions import CONVOLUTIONS
from workbench.passes.schedule.fusion import FUSION
from workbench.passes.schedule.layout import LAYOUT
from workbench.passes.schedule.merging import MERGING
from workbench.passes.schedule.tiling import TILING
from workbench.passes.simplify.branches import BRANCHES
from workbench.passes.simplify.calls import OPENING
from workbench.passes.simplify.detach import DETACHING
from workbench.passes.simplify.neighbours import NEIGHBOURS
from workbench.passes.simplify.products import FORMS
from workbench.passes.simplify.reroll import REROLLING
from workbench.passes.simplify.shield import SHIELD_PRODUCTS, SHIELD_SINGULARITIES
from workbench.passes.simplify.stable import STABLE_FORMS
from workbench.passes.simplify.sums import SUMS
from workbench.xla.options import FLAGS
from workbench.xla.partitions import PARTITIONS

COARSEN = switch("coarsen", "program", "Rewrite the program, or hand it to JAX as it is.", prior=3)

#: Any pass that copies the program does this. Here it is done alone, so that the trace credits it.
SHARING = Pass(
    "share",
    "Computes what is repeated once, and folds constants.",
    lambda region, _: rewritten(region),
    is_phi_calculus=False,
    is_needed=True,
)
SUMMARIES = summaries(SHIELD_PRODUCTS)


def _phase(*passes: Pass, repeats: bool = False) -> Phase:
    """With the passes of the loop strategies, each of which says which pass it follows."""

    def followed(each: Pass) -> Iterator[Pass]:
        yield each
        for later in passes_after(each.name):
            yield from followed(later)

    return Phase(tuple(x for each in passes for x in followed(each)), repeats)


PROGRAM = Declared(
    "program", "Whether, and within what limits, the program is coarsened.", (COARSEN, USE_PASS)
)

#: For a bound function, only these run again for other data.
ON_DATA = _phase(EVALUATION, SUMMARIES, DISTINCT_ROWS)

BUILT_IN = Pipeline(
    value=(
        _phase(
            OPENING,
            DETACHING,
            REROLLING,
            SHARING,
            UNUSED_VALUES,
            STABLE_FORMS,
            BRANCHES,
            SHIELD_SINGULARITIES,
        ),
        # Closing a nest leaves new loops, and scalars can uncouple an array's elements.
        _phase(
            INVARIANTS,
            COUNTING,
            KEYS,
            TABLES,
            INDEXING,
            SINKING,
            HOISTING,
            SCALARISATION,
            repeats=True,
        ),
        ON_DATA,
        _phase(SUMS, GUARDS, NEIGHBOURS, FORMS),
    ),
    derivative=(_phase(SHIELD_PRODUCTS, FENCES, GENERAL_LOOPS, SEGMENTS, BLOCKED_SUMS),),
    schedule=(_phase(CONVOLUTIONS, MERGING, LAYOUT, FUSION, TILING),),
    lowering=(
        _phase(
            ERRORS,
            PRODUCTS_AFTER,
            PRODUCTS_BEFORE,
            SPARSE_UPDATES,
            KERNELS,
            WEIGHTS,
            SMALL_ALGEBRA,
        ),
    ),
    first=(PROGRAM,),
    last=(
        Declared("partitions", "Splits XLA's kernels over threads.", (PARTITIONS,)),
        Declared("XLA options", "Sets XLA's own options.", tuple(flag.decision for flag in FLAGS)),
    ),
)

_current = BUILT_IN


def current() -> Pipeline:
    return _current


def before_data(pipeline: Pipeline) -> tuple[Phase, ...]:
    return pipeline.value[: pipeline.value.index(ON_DATA)]


def after_data(pipeline: Pipeline) -> tuple[Phase, ...]:
    return pipeline.value[pipeline.value.index(ON_DATA) + 1 :]


def install(pipeline: Pipeline) -> None:
    """Later compilations use this one. Those under way keep theirs."""
    global _current
    _current = pipeline


def register(added: Pass, after: str = FORMS.name) -> Pass:
    """Add a pass to every later compilation. It replaces an added pass of the same name."""
    try:
        install(_current.with_pass(added, after))
    finally:
        for decision in added.decisions:
            UNATTACHED.pop(decision.name, None)
    return added


def unregister(name: str) -> None:
    """Take an added pass out again."""
    install(_current.without_pass(name))
