"""Checking the coarsened gradient against an independent one."""

import importlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import workbench as wb
from workbench.compiler.passes.codegen.options import _works
from workbench.compiler.pipeline.compilation import observed
from workbench.diagnostics.trace.document import trace_of

#: A file of each stored format, in a folder for each version.
FIXTURES = Path(__file__).parent / "fixtures"


def _quickly():
    """A reference runs once, so it gets the options with which XLA compiles most quickly."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    older = {"xla_cpu_use_fusion_emitters": False}
    return options | older if _works("cpu", tuple(older.items()), None) else options


def config(**decisions):
    """A strict config with these decisions made at every site."""
    return wb.Config(strict=True, decisions=decisions)


def seeds(start, stop):
    """For a longer search, set WORKBENCH_SEEDS to a range such as 100:2000."""
    return range(*map(int, os.environ.get("WORKBENCH_SEEDS", f"{start}:{stop}").split(":")))


class _PytreeTypes:
    __contains__ = staticmethod(lambda kind: jax.tree_util.is_tree_node(kind))


def flax_nnx(*, in_a_worker=False):
    """Flax 0.12.12 looks for pytrees' types in a private table, which newer JAX has dropped."""
    private = vars(importlib.import_module("jax._src.tree_util"))
    if isinstance(private.setdefault("_registry", _PytreeTypes()), _PytreeTypes) and in_a_worker:
        pytest.skip("Flax does not import on this JAX, so another process cannot load its modules")
    return pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_close(got, want, rtol=1e-9):
    """Each leaf agrees, relative to its largest element, and has the same dtype."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.isfinite(b).all(), "the reference itself is not finite"
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * np.abs(b).max(initial=0))


def assert_no_worse(ours, theirs, exact, floor=1e-4):
    """Each leaf is within ten times JAX's own error, and `floor` of its largest element."""
    for a, b, c in zip(*map(jax.tree.leaves, (ours, theirs, exact)), strict=True):
        assert a.dtype == b.dtype
        a, b, c = (np.asarray(x, float) for x in (a, b, c))
        allowed = 10 * np.abs(b - c).max() + floor * np.abs(c).max()
        assert np.abs(a - c).max() <= allowed, f"ours {a}, JAX's {b}, exact {c}"


def forward_value_and_grad(f, argnums=0):
    """A reference for functions with while loops, which JAX's reverse mode refuses."""
    return lambda *args: (f(*args), jax.jacfwd(f, argnums)(*args))


def check(f, *args, argnums=0, settings=None, reference=jax.value_and_grad, rtol=1e-9, **decisions):
    """Assert that the value and gradient are JAX's, and return the trace of how they were had."""
    settings = settings or config(**decisions)
    args = jax.tree.map(jnp.asarray, args)
    with observed(every_site=False) as compilations:
        got = wb.value_and_grad(f, argnums, config=settings)(*args)
    assert_close(got, jax.jit(reference(f, argnums), compiler_options=_quickly())(*args), rtol)
    return trace_of(compilations[-1])


def operations(f, *args, **decisions):
    """Those of the program at any depth, just before it is differentiated."""
    with observed(every_site=False) as compilations:
        wb.grad(f, config=config(**decisions)).lower(*args)
    stages = dict(compilations[-1].record.stages)
    return list(stages["shield products"].walk())


def rules(trace):
    return {rewrite["rule"] for rewrite in trace["rewrites"]}


def closed(trace):
    return bool(trace["loops"]) and all(loop["closed"] for loop in trace["loops"])


def reasons(trace):
    return " ".join(why for loop in trace["loops"] for why in loop["declined"].values())


def temp_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def repeat(n, step, init):
    return lax.fori_loop(0, n, lambda _, state: step(state), init)


def fold(step, init, rows, reverse=False):
    return lax.scan(lambda state, row: (step(state, row), None), init, rows, reverse=reverse)[0]


def total(tree):
    return sum(jnp.sum(jnp.sin(k + leaf)) for k, leaf in enumerate(jax.tree.leaves(tree)))


def assert_gives(f, x, value, gradient, rtol, settings=None):
    """Against known numbers, element by element."""
    got = wb.value_and_grad(f, config=settings or config())(jnp.asarray(x))
    np.testing.assert_allclose(got[0], value, rtol=rtol)
    np.testing.assert_allclose(got[1], gradient, rtol=rtol)
