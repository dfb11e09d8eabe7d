"""The passes, in the order that they run, and the pipeline that new compilations use."""

from workbench.compiler.ir.builder import rewritten
from workbench.compiler.passes.autodiff.blocked_sums import BLOCKED_SUMS
from workbench.compiler.passes.autodiff.fences import FENCES
from workbench.compiler.passes.autodiff.segments import SEGMENTS
from workbench.compiler.passes.canonicalize.branches import BRANCHES
from workbench.compiler.passes.canonicalize.calls import OPENING
from workbench.compiler.passes.canonicalize.detach import DETACHING
from workbench.compiler.passes.canonicalize.products import FORMS
from workbench.compiler.passes.canonicalize.shield import SHIELD_PRODUCTS, SHIELD_SINGULARITIES
from workbench.compiler.passes.canonicalize.stable import STABLE_FORMS
from workbench.compiler.passes.canonicalize.sums import SUMS
from workbench.compiler.passes.codegen.options import FLAGS
from workbench.compiler.passes.codegen.partitions import PARTITIONS
from workbench.compiler.passes.data.distinct import DISTINCT_ROWS
from workbench.compiler.passes.data.evaluate import EVALUATION
from workbench.compiler.passes.data.summarise import summaries
from workbench.compiler.passes.loops.choose import GENERAL_LOOPS, replacing
from workbench.compiler.passes.loops.code_motion import INVARIANTS
from workbench.compiler.passes.loops.guards import GUARDS
from workbench.compiler.passes.loops.indexing import INDEXING
from workbench.compiler.passes.loops.reroll import REROLLING
from workbench.compiler.passes.loops.sink import SINKING
from workbench.compiler.passes.loops.strategies.by_rows import TABLES
from workbench.compiler.passes.loops.strategies.closed import CLOSING
from workbench.compiler.passes.loops.strategies.hoisted import HOISTING
from workbench.compiler.passes.loops.strategies.keys_first import KEYS
from workbench.compiler.passes.loops.strategies.parallel import PARALLEL_SCANS
from workbench.compiler.passes.loops.strategies.scalarised import SCALARISATION
from workbench.compiler.passes.loops.strategies.scaled import SCALING
from workbench.compiler.passes.loops.strategies.unrolled import UNROLLING
from workbench.compiler.passes.loops.strategies.vectorised import VECTORISING
from workbench.compiler.passes.loops.strategies.wavefront import WAVEFRONTS
from workbench.compiler.passes.loops.trip_counts import COUNTING
from workbench.compiler.passes.loops.unused import UNUSED_VALUES
from workbench.compiler.passes.lowering.errors import ERRORS
from workbench.compiler.passes.lowering.kernels import KERNELS
from workbench.compiler.passes.lowering.products import PRODUCTS_AFTER, PRODUCTS_BEFORE
from workbench.compiler.passes.lowering.small_algebra import SMALL_ALGEBRA
from workbench.compiler.passes.lowering.sparse import SPARSE_UPDATES
from workbench.compiler.passes.schedule.fusion import FUSION
from workbench.compiler.passes.schedule.layout import LAYOUT
from workbench.compiler.passes.schedule.tiling import TILING
from workbench.compiler.rewrite import Pass, Phase, switch
from workbench.compiler.rewrite.decisions import UNATTACHED
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.compiler.rewrite.pipeline import Declared, Pipeline

COARSEN = switch("coarsen", "program", "Rewrite the program, or hand it to JAX as it is.", prior=3)

#: Any pass that copies the program does this. Here it is done alone, so that the trace credits it.
CSE = Pass(
    "share",
    "Eliminates common subexpressions, and folds constants.",
    lambda region, _: rewritten(region),
    is_phi_calculus=False,
    is_needed=True,
)
SUMMARIES = summaries(SHIELD_PRODUCTS)


def _phase(*passes: Pass, repeats: bool = False) -> Phase:
    return Phase(passes, repeats)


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
            CSE,
            UNUSED_VALUES,
            STABLE_FORMS,
            BRANCHES,
            replacing(SCALING),
            SHIELD_SINGULARITIES,
        ),
        # Closing a nest leaves new loops, and scalars can uncouple an array's elements.
        _phase(
            INVARIANTS,
            COUNTING,
            replacing(UNROLLING),
            replacing(KEYS),
            replacing(TABLES),
            INDEXING,
            replacing(VECTORISING),
            replacing(WAVEFRONTS),
            SINKING,
            replacing(HOISTING),
            replacing(CLOSING),
            replacing(PARALLEL_SCANS),
            replacing(SCALARISATION),
            repeats=True,
        ),
        ON_DATA,
        _phase(SUMS, GUARDS, FORMS),
    ),
    derivative=(_phase(SHIELD_PRODUCTS, FENCES, GENERAL_LOOPS, SEGMENTS, BLOCKED_SUMS),),
    schedule=(_phase(LAYOUT, FUSION, TILING),),
    lowering=(
        _phase(
            ERRORS,
            replacing(PRODUCTS_AFTER),
            replacing(PRODUCTS_BEFORE),
            replacing(SPARSE_UPDATES),
            KERNELS,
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
