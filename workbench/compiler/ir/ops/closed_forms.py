"""Calls of the runtime. Each gives a result, whose `meaning` is stated here, and one thing more.

For a closed form, that is whether the result can be trusted. The ratio of a recurrence is
`moved + scaled`, in two parts so that a small time step is not rounded away. Where it is a matrix,
`power` and `times` are the matrix power and the product with a vector, along the last axes.
"""

from typing import Any

from workbench.compiler.ir.nodes import Op
from workbench.compiler.ir.table import Cost, Derivative, define, everywhere, nowhere_known
from workbench.runtime.powers import squarings


def _call(kind: str, operands: str, keywords: str, **facts: Any) -> None:
    usual = {"partials": Derivative.BY_JAX, "domain": nowhere_known, "cost": Cost.CHEAP}
    code = f"rt.{kind}({{all}}{keywords})"
    define(kind, operands=tuple(operands.split()), code=code, **usual | facts)


def _powering(op: Op, width: int) -> float:
    rounds, (_, scaled, _, start, _) = squarings(width, op.params["most"]), op.args
    repeats: int = op.params["most"] >> rounds
    return width * (rounds * scaled.size + (rounds + repeats) * start.size)


_RATIO = "a = moved + scaled; d_a = d_moved + d_scaled; "
_MATRIX = "A = moved + scaled; d_A = d_moved + d_scaled; "

_call(
    "scalar_power",
    "moved scaled b p n",
    ", most={most}",
    meaning=_RATIO + "a**n * p + sum(a**i for i in range(n)) * b",
    tangent=_RATIO
    + """(n * a ** max(n - 1, 0) * p + sum(i * a ** (i - 1) for i in range(1, n)) * b) * d_a
        + a**n * d_p + sum(a**i for i in range(n)) * d_b""",
    units=lambda op: _powering(op, 1),
)

_call(
    "affine_power",
    "moved scaled b p n",
    ", most={most}",
    meaning=_MATRIX + "times(power(A, n), p) + sum(times(power(A, i), b) for i in range(n))",
    tangent=_MATRIX
    + """times(power(A, n), d_p) + sum(times(power(A, n - 1 - i), d_b + times(d_A,
            times(power(A, i), p) + sum(times(power(A, j), b) for j in range(i))))
        for i in range(n))""",
    units=lambda op: _powering(op, op.args[3].shape[-1]),
)

_call(
    "falling_powers",
    "moved scaled",
    ", count={count}",
    meaning=_RATIO + "[a ** (count - 1 - i) for i in range(count)]",
    tangent=_RATIO + "[(count - 1 - i) * a ** max(count - 2 - i, 0) * d_a for i in range(count)]",
)

_call(
    "forced_power",
    "moved scaled b p",
    "",
    meaning=_MATRIX
    + """times(power(A, len(b)), p)
        + sum(times(power(A, i), b[len(b) - 1 - i]) for i in range(len(b)))""",
    tangent=_MATRIX
    + """times(power(A, len(b)), d_p) + sum(times(power(A, len(b) - 1 - i), d_b[i] + times(d_A,
            times(power(A, i), p) + sum(times(power(A, j), b[i - 1 - j]) for j in range(i))))
        for i in range(len(b)))""",
    units=lambda op: op.args[2].size * op.args[3].shape[-1],
)

_call(
    "varying_power",
    "a b p",
    "",
    meaning="""p * prod(a[i] for i in range(len(a)))
        + sum(b[i] * prod(a[j] for j in range(i + 1, len(a))) for i in range(len(a)))""",
    tangent="""d_p * prod(a[i] for i in range(len(a))) + sum(
        (d_b[i] + d_a[i] * (p * prod(a[j] for j in range(i))
            + sum(b[j] * prod(a[k] for k in range(j + 1, i)) for j in range(i))))
        * prod(a[j] for j in range(i + 1, len(a))) for i in range(len(a)))""",
)

# Its second result is a scale, which is 1 unless the total has overflowed.
_call("rescued_sum", "total x", ", axes={axes}", meaning="total", domain=everywhere, cost=Cost.FREE)
