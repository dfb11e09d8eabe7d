"""The rivals that are built in."""

import difflib
from typing import NamedTuple

from workbench.experiments.rivals.whole_calls import KNOWN

EAGER, FORWARD = "jax-eager", "jax-forward"


class System(NamedTuple):
    """One that a program is translated for."""

    title: str
    #: What is imported, which is also what pip installs.
    package: str
    #: The module here that has its `ways` and their `build`.
    module: str
    #: JAX's functions, and its primitives on matrices, that it has as one call.
    calls: frozenset[str]


_TORCH = frozenset({*KNOWN, "cholesky", "triangular_solve", "sort"})
SYSTEMS = {
    "pytorch": System("PyTorch", "torch", "torch_eager", _TORCH),
    "torch-compile": System("PyTorch", "torch", "torch_compiled", _TORCH),
    "casadi": System(
        "CasADi",
        "casadi",
        "casadi_functions",
        frozenset("solve slogdet det logaddexp logsumexp".split()),
    ),
}
NAMES = (FORWARD, *SYSTEMS, EAGER)


def check_name(name: str) -> None:
    if name not in NAMES:
        nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(NAMES)}."
        raise ValueError(f"no rival called {name!r} is built in. {hint}")
