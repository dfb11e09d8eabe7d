"""`explain`: the compilation behind `value_and_grad`, for people to read."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import numpy as np

from workbench import devices
from workbench.api import launch, modules
from workbench.api.calls import Argnums, Function, unwrapped, wrapped
from workbench.api.compiling import differentiate
from workbench.api.data import config_for
from workbench.api.models import subject_of
from workbench.api.staging import Untraceable, fall_back, without_tracing
from workbench.api.statics import Static
from workbench.api.subject import Subject
from workbench.api.traced import traced_numbers
from workbench.compiler.backends.export.module import ExportError, Result, Signature, module_of
from workbench.compiler.cost import target
from workbench.compiler.passes.codegen.partitions import PARTITIONS, with_partitions
from workbench.compiler.pipeline.compilation import Compilation, observed
from workbench.config import Config, checked
from workbench.diagnostics.derivations.derivatives import Derivative, derivatives_in
from workbench.diagnostics.formulas.terms import NoFormula
from workbench.diagnostics.formulas.written import Written
from workbench.diagnostics.trace import details, views
from workbench.diagnostics.trace.derivation import derivation_of
from workbench.diagnostics.trace.document import Trace, ir_text, sources_of, stages_of, trace_of
from workbench.diagnostics.trace.kernels import kernels_of
from workbench.diagnostics.trace.redaction import without_data

#: It has no "+json", so that a notebook stores the trace on one line and not on thousands.
MIME_TYPE = "application/vnd.phi-workbench.trace"

#: XLA can take minutes over a larger program, and the limit curve repeats a pass seven times.
_MOST_DETAILED = 2000


class Explanation:
    """What coarsening did to a function. Print it, or leave it at the end of a notebook cell.

    Its traces, and what a cell shows and so stores, hold the user's data only with `include_data`.
    """

    def __init__(
        self,
        compilation: Compilation,
        staged: Any,
        subject: Subject | None = None,
        *,
        include_data: bool = False,
        written: Written | None = None,
    ) -> None:
        self._compilation, self._subject, self._staged = compilation, subject, staged
        self._is_gradient = subject is None or subject.argnums is not None
        self._x64, self._device = jax.enable_x64.value, devices.current()
        self._trace = trace_of(compilation, is_gradient=self._is_gradient)
        self._include_data, self._written = include_data, written

    @cached_property
    def trace(self) -> Trace:
        """What is shown, as JSON data, less the parts that only `full_trace` has."""
        return self._shown(self._trace)

    @property
    def code(self) -> str | None:
        """The generated Python, which defines `value_and_grad`; None if it was left to JAX."""
        code: str | None = self._trace["code"]
        return code

    @property
    def namespace(self) -> dict[str, Any]:
        """The objects that `code` names. `exec(code, dict(namespace))` runs it."""
        return self._compilation.module.namespace if self._compilation.module else {}

    @property
    def ir(self) -> str:
        """The function as captured, in SSA form."""
        stages = self._trace["stages"]
        return ir_text(self._trace, stages[0]["lines"]) if stages else ""

    @cached_property
    def derivatives(self) -> list[Derivative]:
        """Each segment's and each closed loop's, as SymPy and as LaTeX."""
        with jax.enable_x64(self._x64):
            return [] if self._compilation.failure else derivatives_in(self._compilation.record)

    def formula(self, by: str | int | None = None) -> Any:
        """The whole derivative as one SymPy expression, in the function's own parameter names.

        `by` is a parameter's name or position, and by default the first that is differentiated.
        For an array of up to six elements the result is an `Array`, and for a larger one a `Lambda`
        of the indices. It raises ValueError, with the reason, if there is no formula of up to
        20,000 nodes.
        """
        try:
            if self._written is None:
                raise NoFormula("only what `explain` returns has one")
            return self._written.formula(by)
        except NoFormula as error:
            raise ValueError(f"{self._trace['name']} gets no formula, since {error}") from error

    @cached_property
    def _derived(self) -> Trace:
        if self._written is None or not self._is_gradient:
            return self._trace
        record, sources = self._compilation.record, sources_of(self._compilation)
        return self._trace | {"derivation": derivation_of(self._written, record, sources)}

    def _shown(self, trace: Trace) -> Trace:
        return trace if self._include_data else without_data(trace)

    def to_module(self) -> str:
        """The source of a module that defines `value_and_grad`, and needs only JAX and NumPy.

        It raises ValueError if something prevents that, and names it.
        """
        subject, staged = self._subject, self._staged
        if subject is None:
            raise ExportError("only what `explain` returns can be written out")
        if staged is None or subject.argnums is None or isinstance(subject.f, modules.Pure):
            why = self._compilation.failure or "its arguments hold state"
            why = why if self._is_gradient else "no argument is differentiated"
            raise ExportError(f"the derivative of {subject.name} cannot be written out: {why}")
        with jax.enable_x64(self._x64), devices.using(self._device):
            signature = _signature(subject, staged)
            return module_of(subject.name, staged.jaxpr, signature, target.current().lowering)

    def save_module(self, path: str | os.PathLike[str]) -> None:
        """Write `to_module()`."""
        Path(path).write_text(self.to_module(), "utf-8")

    @cached_property
    def full_trace(self) -> Trace:
        """`trace`, with the derivation, the machine's code and the swell at other limits."""
        return self._shown(self._full_trace)

    @cached_property
    def _full_trace(self) -> Trace:
        compilation, config = self._compilation, checked(self._compilation.config)
        if compilation.failure is not None:
            return self._trace
        size = sum(1 for stage in stages_of(compilation)[-1:] for _ in stage.body.walk())
        if size > _MOST_DETAILED:
            note = (
                f"the program has {size:,} operations; past {_MOST_DETAILED:,}, the trace leaves "
                "out XLA's code and the swell at other limits"
            )
            return self._derived | {"notes": [*self._trace["notes"], note]}
        with jax.enable_x64(self._x64), devices.using(self._device):
            lowered, context = self._staged.lower(), compilation.context
            options = launch.options_for(config, context)
            hlo = launch.compiled_with(lowered, config, context, options).as_text()
            if compilation.every_site and not config.decides(PARTITIONS.name):
                with_partitions(context, hlo)
            return trace_of(compilation, is_gradient=self._is_gradient) | {
                "xla": details.xla_of(lowered.as_text(), hlo),
                "limits": details.limit_curve(compilation),
                "derivation": self._derived["derivation"],
                "kernels": kernels_of(compilation, sources_of(compilation)),
            }

    def to_json(self, *, include_data: bool | None = None) -> str:
        """The full trace. By default, `include_data` is what `explain` was given."""
        if include_data is None:
            trace = self.full_trace
        else:
            trace = self._full_trace if include_data else without_data(self._full_trace)
        return json.dumps(trace, separators=(",", ":"))

    def save(self, path: str | os.PathLike[str], *, include_data: bool | None = None) -> None:
        """Write `to_json()`. JupyterLab opens a file whose name ends in `.phitrace`."""
        Path(path).write_text(self.to_json(include_data=include_data) + "\n", "utf-8")

    def __str__(self) -> str:
        return views.as_text(self._derived)

    def __repr__(self) -> str:
        return views.as_text(self._shown(self._derived))

    def _repr_html_(self) -> str:
        return views.as_html(self._shown(self._derived))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {MIME_TYPE: self.to_json()}


def _signature(subject: Subject, staged: Any) -> Signature:
    assert subject.argnums is not None
    args, results = staged.in_tree.unflatten(staged.jaxpr.in_avals)[0][0], staged.out_tree
    leaves = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Static))
    value, _ = unwrapped(results.unflatten(list(map(Result, range(results.num_leaves)))))
    is_tuple, start = isinstance(subject.argnums, Sequence), results.children()[0].num_leaves
    numbers = np.atleast_1d(subject.argnums).tolist()
    counts = [len(jax.tree.leaves(subject.args[k])) for k in numbers]
    return Signature(
        [[x.value] if isinstance(x, Static) else None for x in leaves],
        subject.traced.names,
        value,
        list(zip(numbers, accumulate(counts, initial=start), strict=False)),
        is_tuple,
        jax.tree.structure(tuple(subject.args)),
    )


def explain(
    f: Function,
    *args: Any,
    argnums: Argnums | None = 0,
    has_aux: bool = False,
    config: Config | None = None,
    include_data: bool = False,
    **keywords: Any,
) -> Explanation:
    """How `value_and_grad(f, argnums, has_aux, config=config)` is compiled for these arguments.

    Of these arrays, only the shapes and dtypes count. Nothing is run but the work on data that are
    bound or closed over. With `argnums=None`, it is `coarsen(f)` that is explained. With
    `include_data`, its traces and a notebook's output keep the constants that may be your data.

    A NumPyro model takes its own arguments and `keywords`, and its potential energy is explained.
    """
    subject = subject_of(f, args, keywords, argnums, has_aux)
    chosen = checked(config_for(f, config))
    return explained(subject, chosen, include_data=include_data, written=Written(subject.pure))


def explained(
    subject: Subject, config: Config, *, every_site: bool = False, **options: Any
) -> Explanation:
    """The `options` are `Explanation`'s."""
    subject = subject.pure
    plain, argnums = subject.by_jax(subject.f), subject.argnums
    if argnums is None and subject.is_traceable:
        with observed(every_site=every_site) as found:
            function = subject.function(config)
            traced = jax.jit(lambda args: wrapped(function(*unwrapped(args)))).trace(
                subject.staged[0]
            )
        return Explanation(found[0], traced, subject, **options)
    checks, argnums = [], () if argnums is None else argnums

    def staged(args: Any) -> Any:
        results, arithmetic = differentiate(subject.by_jax, subject.f, args, {}, argnums, config)
        checks.append(arithmetic)
        return results

    for args, _ in subject.choices:
        try:
            with observed(every_site=every_site) as found:
                traced = jax.jit(staged).trace(args)
        except Untraceable as error:
            failure = error
            continue
        if checks[-1].arithmetic.is_exact(traced_numbers(args)):
            if every_site:
                launch.options_for(config, found[0].context, offers=True)
            return Explanation(found[0], traced, subject, **options)
    without_tracing(lambda: plain(*subject.args), failure)
    compilation = Compilation.start(subject.name, config, is_recorded=True)
    fall_back(compilation, failure)
    return Explanation(compilation, None, subject, **options)
