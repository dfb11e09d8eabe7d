"""Capturing a program so that each operation knows its iteration of a loop that Python ran."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.jaxprs import Reader
from workbench.compiler.frontend.primitives import type_of
from workbench.compiler.frontend.variables import Name
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.nodes import Region, Source, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS

_ITERATION = re.compile(r"\biteration_(\d+)\b")


def in_iteration(number: int) -> AbstractContextManager[Any]:
    """Within this, Python runs that iteration of a loop."""
    return jax.named_scope(f"iteration_{number}")


def from_iteration(number: int) -> AbstractContextManager[Any]:
    """A loop that is traced within this runs that iteration and the rest."""
    return jax.named_scope(f"from_{number}_on")


class Step(Source):
    """A line, at one of the times that it was traced."""

    #: That of the innermost of Python's loops that it is in, within its own region.
    iteration: int | None = None
    #: For a loop, the iterations that Python had run before it.
    skipped: int = 0


def capture_iterations(
    jaxpr: Any, names: Sequence[Name], active: Sequence[bool], *, keeps_rules: bool
) -> Region:
    """Its sources are `Step`s. Unless it `keeps_rules`, calls with a custom derivative are open."""
    pairs = zip(jaxpr.in_avals, names, active, strict=True)
    params = [Value(type_of(aval), name=name, active=flag) for aval, name, flag in pairs]
    reader = _IterationReader(Builder(verbatim=True), keeps_rules)
    mark_activity(body := reader.b.finish(params, reader.read(jaxpr, params)))
    return body


class _IterationReader(Reader):
    def __init__(self, builder: Builder, keeps_rules: bool) -> None:
        super().__init__(builder, located=True)
        self.keeps_rules = keeps_rules

    def source(self, eqn: core.JaxprEqn, own: Source, outer: Source | None) -> Source:
        step, scopes = Step(*own), compat.scopes_of(eqn)
        iterations, skipped = _ITERATION.findall(scopes), re.search(r"\bfrom_(\d+)_on$", scopes)
        step.iteration = int(iterations[-1]) if iterations else getattr(outer, "iteration", None)
        step.skipped = int(skipped[1]) if skipped else 0
        return step

    def inner(self) -> Reader:
        reader = super().inner()
        reader.b.source = self.b.source and Step(*self.b.source)
        return reader

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in CHECKPOINTS:
            return self.read(params["jaxpr"], args)
        has_rule = name in ("custom_jvp_call", "custom_vjp_call")
        if has_rule and not self.keeps_rules:
            code = params["call_jaxpr"]
            if not compat.is_jax_own(compat.open_jaxpr(code)[0]):
                return self.read(code, args)
        return super().equation(eqn, args)
