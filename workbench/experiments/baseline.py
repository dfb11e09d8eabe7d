"""What JAX alone makes of a function."""

import jax

from workbench.api.calls import Function, wrapped
from workbench.api.subject import Executable, Subject
from workbench.experiments.runs import Variant


def unjitted(subject: Subject, function: Function) -> Executable:
    return Executable(lambda: wrapped(function(*subject.pure.args)))


def by_jax(subject: Subject, f: Function) -> Variant:
    function = subject.by_jax(f)
    if executable := subject.jitted(function):
        return Variant(executable)
    message = "JAX cannot jit it, so it runs an operation at a time."
    try:
        (executable := unjitted(subject, function)).call()
    except (TypeError, ValueError):
        # Only then are the function's own jits and loops undone, which is far slower still.
        executable = unjitted(subject, jax.disable_jit()(function))
    return Variant(executable, message=message)
