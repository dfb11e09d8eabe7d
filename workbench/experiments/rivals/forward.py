"""JAX's forward mode, with a tangent for each number that is differentiated."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax import lax
from jax.flatten_util import ravel_pytree

from workbench.api.calls import Function
from workbench.api.subject import Executable, Subject
from workbench.diagnostics.timing import Elsewhere, seconds
from workbench.experiments.processes import Failed
from workbench.experiments.runs import SLOWEST_IN_TURNS, Variant

#: `jacfwd` takes all directions at once, which is quickest only while their arrays stay small.
_WIDTHS = 16, 256
_TRIALS = 3


def variant_of(subject: Subject, f: Function, timeout_s: float) -> Variant:
    if (argnums := subject.pure.argnums) is None:
        raise Failed("unsupported", "no derivative is asked for, so it has no forward mode.")
    varied = [subject.pure.args[k] for k in ([argnums] if isinstance(argnums, int) else argnums)]
    count = sum(map(jnp.size, jax.tree.leaves(varied)))
    trials = []
    for width in dict.fromkeys(max(min(x, count), 1) for x in _WIDTHS):
        first = _compiled(subject, f, width, width)
        if (first.temp_bytes or 0) > psutil.virtual_memory().available / 2:
            break
        took = seconds(first.call)
        took = min(seconds(first.call) for _ in range(_TRIALS)) if took < SLOWEST_IN_TURNS else took
        trials.append((took * math.ceil(count / width), width, first))
        # Wider batches are a few times quicker at best.
        if trials[-1][0] > 4 * timeout_s:
            break
    if not trials:
        raise Failed("memory", "its tangents would need more than half of the memory that is free.")
    estimate, width, executable = min(trials, key=lambda x: x[0])
    if estimate > timeout_s:
        cause = f"its {count:,} directions would take about {estimate:,.0f} s"
        raise Failed("timeout", f"{cause}, and the limit is {timeout_s:g} s.")
    executable = executable if width >= count else _compiled(subject, f, width, count)
    words = f"it is jax.jvp under jit, in {count:,} direction{'s' * (count != 1)}"
    words += f", {width} at a time." if width < count else "."
    if estimate < SLOWEST_IN_TURNS:
        return Variant(executable, message=words)
    results = list[Any]()
    samples = [seconds(lambda: results.append(jax.block_until_ready(executable.call())))]
    done = Elsewhere(results[0], lambda _: samples[0])
    return Variant(executable._replace(call=done), message=words, samples=samples)


def _compiled(subject: Subject, f: Function, width: int, count: int) -> Executable:
    """In the first `count` directions, of which it takes `width` at a time."""
    argnums, has_aux = subject.pure.argnums, subject.pure.has_aux
    assert argnums is not None
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def value_and_grad(*args: Any, **kwargs: Any) -> Any:
        flat, unravel = ravel_pytree([args[k] for k in positions])

        def at(flat: Any) -> Any:
            own = dict(zip((k % len(args) for k in positions), unravel(flat), strict=True))
            results = f(*(own.get(k, x) for k, x in enumerate(args)), **kwargs)
            return (results[0] if has_aux else results), results

        results, derivatives = _in_batches(at, flat, width, count)
        derivatives = jnp.zeros_like(flat).at[:count].set(derivatives[:count].astype(flat.dtype))
        gradient = unravel(derivatives)
        return results, gradient[0] if isinstance(argnums, int) else tuple(gradient)

    if (executable := subject.jitted(value_and_grad)) is None:
        cause = "as with Python's own control flow, or a rule that is only for reverse mode"
        raise Failed("unsupported", f"JAX cannot jit its forward mode, {cause}.")
    return executable


def _in_batches(at: Callable[[Any], Any], flat: Any, width: int, count: int) -> tuple[Any, Any]:
    def along(k: Any) -> Any:
        direction = (jnp.arange(flat.size) == k).astype(flat.dtype)
        _, derivative, results = jax.jvp(at, (flat,), (direction,), has_aux=True)
        return results, derivative

    batch = jax.vmap(along, out_axes=(None, 0))
    numbers = jnp.arange(math.ceil(count / width) * width).reshape(-1, width)
    if len(numbers) == 1:
        results, derivatives = batch(numbers[0])
        return results, derivatives
    results, derivatives = lax.map(batch, numbers)
    return jax.tree.map(lambda x: x[0], results), derivatives.ravel()
