"""`explain`: the compilation behind `value_and_grad`, for people to read."""

import json
from dataclasses import dataclass
from typing import Any

import jax

from workbench.ir.analysis import active_positions
from workbench.pipeline import views
from workbench.pipeline.calls import name_of
from workbench.pipeline.compilation import Compilation
from workbench.pipeline.config import Config, checked
from workbench.pipeline.trace import Trace, trace_of
from workbench.pipeline.transforms import (
    Argnums,
    Function,
    Untraceable,
    differentiate,
    differentiated_positions,
    fall_back,
    without_tracing,
    wrapped_call,
)


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What coarsening did to a function. Print it, or leave it at the end of a notebook cell.

    Attributes:
        trace: Everything that is shown, as JSON data.
        namespace: What `code` refers to but cannot spell out: opaque primitives and large
            constants. `exec(code, dict(namespace))` runs it.
    """

    trace: Trace
    namespace: dict[str, Any]

    @property
    def code(self) -> str | None:
        """The generated Python, which defines `value_and_grad`; None if it was left to JAX."""
        code: str | None = self.trace["code"]
        return code

    @property
    def ir(self) -> str:
        """The function as captured, in SSA form."""
        return str(self.trace["stages"][0]["ir"]) if self.trace["stages"] else ""

    def to_json(self) -> str:
        return json.dumps(self.trace, indent=1)

    def __repr__(self) -> str:
        return views.as_text(self.trace)

    def _repr_html_(self) -> str:
        return views.as_html(self.trace)


def explain(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
) -> Explanation:
    """How `value_and_grad(f, argnums, has_aux, config=config)` is compiled for these arguments.

    Only their shapes and dtypes count, and nothing is run.
    """
    compilation = _compiled(f, args, argnums, has_aux, checked(config))
    module = compilation.module
    if module is None:
        return Explanation(trace_of(compilation, None), {})
    params = compilation.stages[0].program.body.params
    active = active_positions(params)
    numbers = active[0] if len(active) == 1 else active
    value = f"lambda *leaves: {module.entry}(*leaves)[0]"
    code = f"{module.source}\n\nvalue_and_grad = jax.value_and_grad({value}, {numbers})\n"
    return Explanation(trace_of(compilation, code), module.namespace)


def _compiled(
    f: Function, args: tuple[Any, ...], argnums: Argnums, has_aux: bool, config: Config
) -> Compilation:
    plain = jax.value_and_grad(f, argnums, has_aux)
    found: list[Compilation] = []

    def staged(args: Any, kwargs: Any) -> None:
        found.append(
            differentiate(
                lambda g: jax.value_and_grad(g, argnums, has_aux), f, args, kwargs, argnums, config
            )[1]
        )

    for numbers_too in (False, True):
        try:
            jax.eval_shape(
                staged,
                *wrapped_call(args, {}, differentiated_positions(argnums, args), numbers_too),
            )
            return found[0]
        except Untraceable as error:
            failure = error
    without_tracing(lambda: plain(*args), failure)
    compilation = Compilation.start(name_of(f), config)
    fall_back(compilation, failure)
    return compilation
