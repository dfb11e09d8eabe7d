"""Random notebooks agree with JAX at every call, and need little more memory than it does."""

import jax
import numpy as np
import pytest
from notebook_programs import Notebook
from support import assert_no_worse, config, seeds

import workbench as wb

SEEDS = seeds(0, 12)


def furthest(exact, *tries):
    return max(tries, key=lambda x: np.abs(np.asarray(x, float) - np.asarray(exact)).max())


def assert_agrees(got, twin, notebook):
    args = notebook.twins_args()
    theirs = twin(*args)
    try:
        assert_no_worse(got, theirs, theirs, 1e-8 if notebook.is_wide else 1e-4)
    except AssertionError:
        if notebook.is_wide:
            raise
        with jax.enable_x64(True):
            exact = twin(*(np.asarray(x, float) for x in args))
        # JAX's roundings can cancel by chance, so its error is the largest at data a rounding away.
        *others, data = args
        steps = np.random.default_rng(0).integers(-1, 2, (24, len(data)))
        tries = [theirs, *(twin(*others, np.float32(data * (1 + 1.2e-7 * x))) for x in steps)]
        assert_no_worse(got, jax.tree.map(furthest, exact, *tries), exact)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_jax_at_every_call(seed):
    notebook = Notebook(seed)
    print(notebook.source, {k: x for k, x in vars(notebook).items() if np.isscalar(x)})
    program = notebook.names["program"]
    ours = notebook.batched(
        wb.value_and_grad(program, config=config())
        if notebook.way == "grad"
        else jax.value_and_grad(wb.coarsen(program, config=config()))
    )
    twin = jax.jit(notebook.batched(jax.value_and_grad(notebook.names["twin"])))
    with jax.enable_x64(notebook.is_wide):
        if notebook.raises:
            with pytest.raises(Exception, match="width"):
                jax.block_until_ready(ours(*notebook.args))
            return
        compiled = jax.jit(ours).lower(*notebook.args).compile()
        theirs = twin.lower(*notebook.twins_args()).compile()
        assert_agrees(compiled(*notebook.args), twin, notebook)
        got, wanted = (x.memory_analysis().temp_size_in_bytes for x in (compiled, theirs))
        assert got <= 4 * wanted + 2**26
        for k in range(notebook.changes):
            notebook.change(0.4 + 0.1 * k)
            assert_agrees(ours(*notebook.args), twin, notebook)
    if seed % 32 == 0:
        jax.clear_caches()
