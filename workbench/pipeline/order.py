"""The passes, in the order that they run."""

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
from workbench.passes import Pass
from workbench.passes.declare import switch
from workbench.xla.forms import FORMS
from workbench.xla.fusion import FUSION, SINES
from workbench.xla.kernels import KERNELS
from workbench.xla.lanes import LANES
from workbench.xla.layout import LAYOUT
from workbench.xla.tiling import TILING

COARSEN = switch("coarsen", "program", "Rewrite the program, or hand it to JAX as it is.", prior=3)

_SIMPLIFY_LOOPS = (TIDY, INDEXING, VECTORISATION, SINKING, TIDY, HOISTING)

#: These make the value cheaper too. The loop rules run three times: closing a nest leaves new
#: loops for its inner levels, and splitting an array into scalars can uncouple its elements.
VALUE_PASSES: tuple[Pass, ...] = (
    DETACHING,
    REROLLING,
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
