"""JAX with no `jit`: each operation is dispatched from Python, in loops too."""

import jax

from workbench.api.calls import Function
from workbench.api.subject import Executable, Subject
from workbench.compiler.frontend.jaxprs import capture_identity
from workbench.diagnostics.timing import Elsewhere, seconds
from workbench.experiments.baseline import unjitted
from workbench.experiments.processes import Failed
from workbench.experiments.rivals.portable import operations_run
from workbench.experiments.runs import Variant

#: A gradient takes up to this long for each operation of the value.
_SECONDS_EACH = 1e-3


def expected_seconds(subject: Subject) -> float:
    """It is infinite where it is not known: with a while loop, or with no trace."""
    if not subject.is_traceable:
        return float("inf")
    return _SECONDS_EACH * operations_run(capture_identity(subject.traced.jaxpr))


def variant_of(subject: Subject, f: Function, timeout_s: float) -> Variant:
    if expected_seconds(subject) > timeout_s:
        raise Failed("timeout", f"it could take over {timeout_s:g} s, an operation at a time.")
    call = unjitted(subject, jax.disable_jit()(subject.by_jax(f))).call
    # The first call compiles each kind of operation.
    results, took = jax.block_until_ready(call()), seconds(call)
    return Variant(Executable(Elsewhere(results, lambda _: took)), samples=[took])
