"""The hash behind JAX's random numbers, written out. On a CPU, JAX makes a loop of it.

It is Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel Random Numbers: As Easy as
1, 2, 3", SC 2011, doi:10.1145/2063384.2063405.
"""

from itertools import cycle

import numpy as np
from jax import Array, lax

from workbench.ir.nodes import Op
from workbench.ops.small import Spelling

#: For more numbers than this, the loop is as quick.
MOST_HASHED = 32

_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
_PARITY = np.uint32(0x1BD11BDA)
_ROUNDS, _ROUNDS_PER_KEY = 20, 4


def _hashed(first: Array, second: Array, x: Array, y: Array) -> list[Array]:
    keys = first, second, first ^ second ^ _PARITY
    x, y = x + first, y + second
    for done, turn in zip(range(1, _ROUNDS + 1), cycle(_ROTATIONS)):
        x = x + y
        y = x ^ (y << np.uint32(turn) | y >> np.uint32(32 - turn))
        if done % _ROUNDS_PER_KEY == 0:
            k = done // _ROUNDS_PER_KEY
            x, y = x + keys[k % 3], y + keys[(k + 1) % 3] + np.uint32(k)
    # XLA would repeat all of it in each kernel that uses a result.
    return list(lax.optimization_barrier((x, y)))


def threefry(op: Op) -> Spelling | None:
    return _hashed if 0 < op.results[0].size <= MOST_HASHED else None
