"""Elementary functions as calls of a math library, for a GPU.

Our polynomials rely on subnormal numbers being flushed to zero, which XLA does only on a CPU. On a
GPU these are libdevice's functions, as XLA's own are.
"""

from collections.abc import Callable

from workbench.compiler.backends.kernel import elementary
from workbench.compiler.backends.kernel.ir import Node

NAMES = """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 lgamma log log1p
    log2 sin sinh tan tanh""".split()


def _called(name: str) -> Callable[..., Node]:
    return lambda x, *others: x.builder.op("library", x, *others, attribute=name)


_exp, _log = _called("exp"), _called("log")

FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: _called(name) for name in NAMES},
    "decay": lambda x: _exp(-abs(x)),
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "log1p_of_decay": _called("log1p"),
    "pow": lambda x, y: elementary.small_power(x, y) or _called("pow")(x, y),
    "log_of_base": lambda x: _log(x.equals(0).select(1, x)),
}
