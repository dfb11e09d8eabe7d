"""Naming each equation after the user's line, so that XLA's operations can be traced back to it.

XLA's own table of frames would not do. It has the lines of the generated code, and JAX traces a
function such as `where` once, with the line of its first caller.
"""

import re
from functools import partial
from typing import Any

import jax
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.python.source import is_own_file
from workbench.compiler.ir.emit import origin_of
from workbench.compiler.ir.nodes import Region, Source
from workbench.compiler.pipeline.lowering import Lowering
from workbench.runtime.late import LATE_CALL

_LABEL = re.compile(r'op_name="[^"]*\bline_(\d+)_(\d*)')


class Labels:
    """Call it on a jaxpr. `source_in` then reads the attributes of an operation in the HLO."""

    def __init__(self) -> None:
        self._numbers: dict[Source, int] = {}
        self._sources: list[Source] = []
        #: The last that it was called on, and the equations that it has met.
        self.jaxpr: Any = None
        self.count = 0
        #: The region of each kernel of ours, by the name of its target.
        self.kernels: dict[str, Region] = {}

    def __call__(self, jaxpr: Any) -> Any:
        self.jaxpr = jaxpr
        return self._labelled(None, True, jaxpr)

    def source_in(self, attributes: str) -> Source | None:
        return self._sources[int(found[1])] if (found := _LABEL.search(attributes)) else None

    def iterations_in(self, attributes: str) -> int | None:
        """Those of a scan, which XLA does not always state."""
        return int(found[2]) if (found := _LABEL.search(attributes)) and found[2] else None

    def _labelled(self, outer: Source | None, has_lines: bool, jaxpr: Any) -> Any:
        def labelled(eqn: core.JaxprEqn) -> Any:
            self.count += 1
            source = (line_of(eqn) if has_lines else None) or outer
            if eqn.primitive.name == LATE_CALL:
                rewrite = partial(self._rewritten, eqn.params["rewrite"])
                return eqn.replace(params=eqn.params | {"rewrite": rewrite})
            is_shared = eqn.primitive.name == "jit" and compat.is_jax_own(
                compat.open_jaxpr(eqn.params["jaxpr"])[0]
            )
            inside = partial(self._labelled, source, has_lines and not is_shared)
            eqn = compat.with_jaxprs(eqn, inside)
            iterations = eqn.params["length"] if eqn.primitive.name == "scan" else ""
            return (
                compat.in_scope(eqn, f"line_{self._number(source)}_{iterations}") if source else eqn
            )

        return compat.with_equations(jaxpr, labelled)

    def _rewritten(self, rewrite: Any, jaxpr: Any, destination: compat.Destination) -> Any:
        late = jax.make_jaxpr(rewrite(jaxpr, destination))(*jaxpr.in_avals)
        if isinstance(rewrite, Lowering):
            self.kernels |= rewrite.kernels
        return core.jaxpr_as_fun(self._labelled(None, True, late))

    def _number(self, source: Source) -> int:
        if source not in self._numbers:
            self._numbers[source] = len(self._sources)
            self._sources.append(source)
        return self._numbers[source]


def line_of(eqn: core.JaxprEqn) -> Source | None:
    frame = compat.user_frame(eqn)
    source = frame and origin_of(Source(frame.file_name, frame.start_line))
    return source if source and not is_own_file(source.file) else None
