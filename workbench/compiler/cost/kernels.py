"""What is expected of a program's kernels before it is differentiated."""

from workbench.compiler.analysis.batches import Batches
from workbench.compiler.analysis.dense import LARGE, is_large
from workbench.compiler.backends.kernel.decompose import own_obstacle
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region
from workbench.compiler.ir.table import definition

#: About as many members as a chunk of a batch has.
_CHUNK = 16


def _may_be_held(op: Op) -> bool:
    """Calls are opened before kernels are formed, and the runtime's functions are arithmetic."""
    if isinstance(op, Opaque):
        return (op.holds_small_code and not op.effects) or own_obstacle(op) is None
    return "lax." not in (definition(op).code or "") or own_obstacle(op) is None


def may_be_kernel(loop: Loop) -> bool:
    return all(map(_may_be_held, loop.body.walk()))


def chunk_share(loop: Loop) -> float:
    """The share of its batch that one chunk has, or 1 if it has none."""
    batch = Batches([loop]).around(loop)
    return min(1, _CHUNK / batch.size) if batch else 1


def has_large_arrays(region: Region) -> bool:
    """If so, its straight-line code may become a kernel."""
    return any(is_large(x) or (isinstance(x, Opaque) and x.largest >= LARGE) for x in region.walk())
