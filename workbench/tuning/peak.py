"""How near a program is to the rate at which the device multiplies large matrices."""

import jax
import jax.numpy as jnp
import numpy as np

from workbench.experiments.timing import Call, interleaved
from workbench.tuning.space import Trial

_DTYPES = {"f32": jnp.float32, "f64": jnp.float64}
_ORDER = 1024
#: Below this many multiply-adds a second, a program is far from the peak of any device.
_FAR = 1e9

_product = jax.jit(jnp.matmul)


def products_of(trial: Trial) -> float:
    """Its multiply-adds in products and convolutions."""
    return sum(trial.work.get(f"products {name}", 0) for name in _DTYPES)


def share_of_peak(trial: Trial, call: Call) -> float | None:
    """The share of its time that its products would take at the peak. None if they are few."""
    if not trial.seconds or products_of(trial) / trial.seconds < _FAR:
        return None
    name = max(_DTYPES, key=lambda name: trial.work.get(f"products {name}", 0))
    matrix = jnp.ones((_ORDER, _ORDER), _DTYPES[name])
    times = interleaved({"own": call, "peak": lambda: _product(matrix, matrix)}, rounds=5)
    return float(np.median(times["peak"] / times["own"])) * products_of(trial) / _ORDER**3
