"""The IR's elementwise operations as SymPy's own functions, for expressions that users handle.

The compiler's own terms are never evaluated, and so cannot be given away as they are.
"""

import operator
from collections.abc import Callable
from typing import Any

import sympy
from sympy import Expr, Rational, exp, log
from sympy.codegen.cfunctions import expm1, log1p
from sympy.codegen.numpy_nodes import logaddexp


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def _sigmoid_derivative(x: Expr) -> Expr:
    return _sigmoid(x) * _sigmoid(-x)


_SAME_NAME = """exp log sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2
    erf erfc sign floor digamma polygamma""".split()

#: By the kind of an operation: from its operands and parameters, to its meaning.
MEANINGS: dict[str, Callable[..., Any]] = {
    **{kind: getattr(sympy, kind) for kind in _SAME_NAME},
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "neg", "mul", "pow")},
    **{kind: getattr(sympy, kind.title()) for kind in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{kind: getattr(sympy, kind.title()) for kind in ("abs", "max", "min")},
    "div": operator.truediv,
    "integer_pow": lambda x, y: x**y,
    "rsqrt": lambda x: x ** Rational(-1, 2),
    "ceil": sympy.ceiling,
    "lgamma": sympy.loggamma,
    "exp2": lambda x: 2**x,
    "log1p": lambda x: log(1 + x),
    "expm1": lambda x: exp(x) - 1,
    "exp_minus_one": lambda x: exp(x) - 1,
    "one_minus_square": lambda x: 1 - x**2,
    "softplus": lambda x: log(1 + exp(x)),
    "logistic": _sigmoid,
    "sigmoid": _sigmoid,
    "sigmoid_slope": _sigmoid_derivative,
    "times_sigmoid": lambda k, x: k * _sigmoid(x),
    "times_sigmoid_slope": lambda k, x: k * _sigmoid_derivative(x),
    "times_exp": lambda x, power: x * exp(power),
    "relu": lambda x: sympy.Max(x, 0),
}

#: The same, for an expression that is to be computed: those above would overflow or lose digits.
STABLE_MEANINGS: dict[str, Callable[..., Any]] = MEANINGS | {
    "log1p": log1p,
    "expm1": expm1,
    "exp_minus_one": expm1,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "softplus": lambda x: logaddexp(0, x),
}
