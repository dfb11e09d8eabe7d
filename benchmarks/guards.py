"""What checking all that a function reads adds to each call.

python benchmarks/guards.py
"""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from workbench.api.guards.checks import Guards
from workbench.gallery import EXAMPLES

PENALTY = 0.1
SETTINGS = {"rate": 0.01, "steps": 100}


@dataclass
class Model:
    scale: float = 2.0

    def predict(self, p: Any) -> Any:
        return self.scale * jnp.tanh(SETTINGS["rate"] * p)


MODEL = Model()


def with_globals(p: Any) -> Any:
    return jnp.sum(MODEL.predict(p) ** 2) + PENALTY * jnp.sum(p**2)


def over(data: Any) -> Callable[[Any], Any]:
    return lambda p: jnp.sum((np.asarray(data) - p) ** 2)


def microseconds(f: Any) -> float:
    count, _ = (timer := timeit.Timer(Guards.on(f).changed)).autorange()
    return 1e6 * min(timer.repeat(5, count)) / count


def main() -> None:
    gallery = [microseconds(example.at("large")[0]) for example in EXAMPLES.values()]
    print(f"the gallery: median {np.median(gallery):.1f} µs, most {max(gallery):.1f} µs")
    others = {
        "globals, a dict, an object and its method": with_globals,
        "a NumPy array of 8 kB": over(np.ones(1000)),
        "a NumPy array of 8 MB": over(np.ones(1_000_000)),
        "a DataFrame of 80 kB": over(pd.DataFrame(np.ones((1000, 10)))),
    }
    for name, f in others.items():
        print(f"{name}: {microseconds(f):,.1f} µs")


if __name__ == "__main__":
    main()
