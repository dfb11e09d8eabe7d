"""A rival that the user wrote: in JAX, or with NumPy, Numba, PyTorch or anything else."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from workbench.api.calls import Function, wrapped
from workbench.api.subject import Executable, Subject
from workbench.diagnostics.agreement import shapes_of
from workbench.diagnostics.memory import peak_growth
from workbench.diagnostics.timing import Elsewhere, seconds
from workbench.experiments.baseline import by_jax
from workbench.experiments.runs import Variant


def variant_of(subject: Subject, rival: Function, expected: Any) -> Variant:
    jitted = None
    # Each library refuses a tracer with an error of its own.
    with suppress(Exception):
        jitted = subject.jitted(rival)
    variant = Variant(jitted) if jitted and shapes_of(jitted.call()) else _as_it_is(subject, rival)
    if (shapes := shapes_of(variant.executable.call())) == shapes_of(expected):
        return variant
    if subject.argnums is None or shapes != shapes_of(expected[0]):
        raise ValueError(
            f"its results have the shapes {shapes}, and JAX's have {shapes_of(expected)}"
        )
    try:
        (variant := by_jax(subject, rival)).executable.call()
    except Exception as error:
        raise ValueError(
            f"it gives only the value, and JAX's derivative of it raises {type(error).__name__}. "
            "Return the value and the gradient"
        ) from None
    return variant


def _forms(args: Any) -> Iterator[tuple[Any, str]]:
    """The arguments are converted beforehand, so that no call is charged for that."""

    def converted(convert: Function) -> Any:
        arrays = jax.Array | np.ndarray
        return jax.tree.map(lambda x: convert(np.array(x)) if isinstance(x, arrays) else x, args)

    with suppress(TypeError):
        yield converted(np.asarray), " on NumPy's arrays"
    yield args, ""
    if torch := sys.modules.get("torch"):
        with suppress(TypeError):
            yield converted(torch.from_numpy), " on PyTorch's tensors"


def _as_it_is(subject: Subject, rival: Function) -> Variant:
    errors = []
    for args, words in _forms(subject.pure.args):
        call, start = partial(rival, *args), time.perf_counter()
        try:
            results = wrapped(jax.tree.map(_as_array, jax.block_until_ready(call())))
        except Exception as error:
            errors.append(error)
            continue
        first_s = time.perf_counter() - start
        took, peak_bytes = peak_growth(partial(seconds, call))
        # A rival may write to the arrays that it returned before.
        timed = Elsewhere(jax.tree.map(np.array, results), partial(seconds, call))
        message = f"JAX cannot jit it, so it runs as it is{words}."
        executable = Executable(timed, first_s - took if first_s > 2 * took else None)
        return Variant(executable, message=message, peak_bytes=peak_bytes)
    raise errors[0]


def _as_array(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))
    return leaf.numpy(force=True) if is_tensor else leaf
