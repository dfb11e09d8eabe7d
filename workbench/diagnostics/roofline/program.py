"""All that an executable runs, as one region: after every rewrite, and with our kernels opened."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from workbench import compat
from workbench.compiler.backends.call import KernelCall
from workbench.compiler.backends.kernel.sigmoids import with_shared_exponentials
from workbench.compiler.frontend.jaxprs import FinalReader
from workbench.compiler.frontend.primitives import type_of
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Opaque, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import UNKNOWN, definition, is_arithmetic
from workbench.compiler.pipeline.lowering import Lowering


def program_of(jaxpr: Any) -> Region:
    """`jaxpr` is closed, and is for a CPU."""
    params, b = [Value(type_of(x)) for x in jaxpr.in_avals], Builder()
    results = _Reader(b, "cpu").read(compat.expanded(jaxpr), params)
    return with_shared_exponentials(pruned(b.finish(params, results)))


class _Reader(FinalReader):
    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        if isinstance(rewrite := eqn.params.get("rewrite"), Lowering):
            return self.b.inline(rewrite.region(eqn.params["call_jaxpr"]), args, self._opened)
        return super().equation(eqn, args)

    def _opened(self, b: Builder, op: Op) -> Sequence[Value] | None:
        if isinstance(op, Opaque) and isinstance(op.apply, KernelCall):
            return b.inline(op.apply.region, op.args, self._opened)
        is_unknown = definition(op) is UNKNOWN and all(x.dtype is not None for x in op.args)
        if isinstance(op, Opaque) and is_unknown and not is_arithmetic(op):
            # It may be a call that the last passes left closed, such as a checkpoint.
            types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.args)
            return self.with_(b, located=False).read(jax.make_jaxpr(op.apply)(*types), op.args)
        return None
