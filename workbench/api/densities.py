"""A bound NumPyro model's recorded densities, each compiled once however often it is traced."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api.data import WithData
from workbench.api.transforms import coarsen, value_and_grad
from workbench.compiler.frontend.primitives import strong
from workbench.compiler.ir.keys import Recent
from workbench.config import Config, ConfigMismatch
from workbench.runtime.tangents import Perturbed

_MOST_PROGRAMS = 8


class _Compiled:
    def __init__(self, name: str, jaxpr: Any, config: Config) -> None:
        def density(*values: Any) -> Any:
            return jaxpr_as_fun(jaxpr)(*values)

        def potential(*values: Any) -> Any:
            return density(*values)[0]

        density.__name__ = potential.__name__ = name
        # What was tuned is the gradient of the potential, and nothing else.
        untuned = replace(config, decisions={}, program=None) if config.program else config
        self.values = coarsen(WithData(density), config=untuned)
        self.gradient = cache(partial(value_and_grad, WithData(potential), config=config))


class Densities:
    def __init__(self, name: str, config: Config) -> None:
        self._name, self._config = name, config
        self._compiled = Recent[_Compiled](_MOST_PROGRAMS)

    def _of(self, jaxpr: Any) -> _Compiled:
        if (known := self._compiled.get(key := _key_of(jaxpr))) is None:
            known = self._compiled.put(key, _Compiled(self._name, jaxpr, self._config))
        return known

    def totals(self, jaxpr: Any, inputs: Sequence[Any]) -> Any:
        return self._of(jaxpr).values(*inputs)

    def potential(self, jaxpr: Any, inputs: Sequence[Any]) -> Any:
        """A sampler takes the whole gradient, so both sweeps are compiled together."""
        compiled = self._of(jaxpr)

        def value(*inputs: Any) -> Any:
            return strong(compiled.values(*inputs)[0])

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            moved = Perturbed.among(tangents)
            try:
                total, gradient = compiled.gradient(tuple(moved.take(range(len(primals)))))(
                    *primals
                )
            except ConfigMismatch:
                raise
            except (TypeError, ValueError, NotImplementedError):
                # The model may have only a forward mode, which the sampler can be told to use.
                (total,), (tangent,) = moved.jvp(lambda *xs: [value(*xs)], primals, tangents)
                return total, tangent
            terms = (jnp.sum(x * t) for x, t in zip(gradient, moved.take(tangents), strict=True))
            return strong(total), sum(jnp.real(x).astype(total.dtype) for x in terms)

        function = jax.custom_jvp(value)
        function.defjvp(jvp, symbolic_zeros=True)
        return function(*inputs)


def _key_of(jaxpr: Any) -> Hashable:
    """A model may compute its constants afresh in each run, so they are known by their numbers."""
    structure = compat.Structure()

    def digest(x: Any) -> Hashable:
        if not compat.is_readable(x):
            return structure.of(x)
        return hashlib.sha256(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data).digest()

    return structure.without_constants(jaxpr), *(digest(x) for _, x in compat.constants_of(jaxpr))
