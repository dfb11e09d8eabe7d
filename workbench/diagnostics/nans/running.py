"""Compiling a watched program, which runs only a few times, as quickly as can be."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from workbench import compat

_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
#: Fusion would copy the long chain of stamps into each of its readers.
_UNFUSED = _QUICKLY | {"xla_disable_hlo_passes": "fusion"}


def whole(closed: Any) -> Callable[..., Any]:
    return jax.jit(core.jaxpr_as_fun(closed), compiler_options=_UNFUSED)


class ByEquation:
    """It compiles each equation of a jaxpr alone, and those that are alike only once."""

    def __init__(self) -> None:
        self._pieces: dict[Any, Any] = {}

    def __call__(self, closed: Any) -> Callable[..., Any]:
        with ThreadPoolExecutor() as pool:
            for eqn in compat.open_jaxpr(closed)[0].eqns:
                if (key := _key(eqn)) not in self._pieces:
                    self._pieces[key] = pool.submit(_lowered(eqn).compile, _options(eqn))
        return partial(self._run, *compat.open_jaxpr(closed))

    def _run(self, jaxpr: core.Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(x: Any) -> Any:
            return np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else env[x]

        for eqn in jaxpr.eqns:
            results = self._pieces[_key(eqn)].result()(*map(read, eqn.invars))
            env.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
        return list(map(read, jaxpr.outvars))


def _lowered(eqn: Any) -> Any:
    args = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars)
    return jax.jit(partial(eqn.primitive.bind, **eqn.params)).lower(*args)


def _options(eqn: core.JaxprEqn) -> dict[str, Any]:
    return _UNFUSED if eqn.primitive.name in ("scan", "while", "cond") else _QUICKLY


def _key(eqn: core.JaxprEqn) -> Any:
    return eqn.primitive, *eqn.params.items(), *(x.aval for x in eqn.invars)
