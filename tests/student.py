"""Reading a derivation in order from its text, as a student would, with numbers put in."""

import ast
import itertools
import math

import numpy as np
from scipy import special

FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in "exp log sqrt sin cos tan atan sinh cosh tanh asinh".split()
    },
    "sum": sum,
    "prod": math.prod,
    "max": max,
    "range": range,
    "next": next,
    "Abs": abs,
    "min": min,
    "floor": math.floor,
    "ceiling": math.ceil,
    "count": itertools.count,
    "erf": special.erf,
    "pi": math.pi,
    "sign": np.sign,
    "stop_gradient": lambda x: x,
    "oo": math.inf,
    "matrix_power": lambda rows, n: np.linalg.matrix_power(np.array(rows, float), n),
}


class Quantity:
    """One symbol with indices. Each of its equations has a pattern of them, and a right side."""

    def __init__(self, scope):
        self.scope, self.equations, self.known = scope, [], {}

    def __getitem__(self, index):
        if index not in self.known:
            found = (self.by(equation, index) for equation in self.equations)
            self.known[index] = next(x for x in found if x is not None)
        return self.known[index]

    def by(self, equation, index):
        (pattern, right), bound = equation, {}
        for part, k in zip(pattern, index if isinstance(index, tuple) else [index], strict=True):
            name, _, shift = part.partition(" + ")
            if (name.isdigit() and k != int(name)) or k < int(shift or 0):
                return None
            bound[name] = k - int(shift or 0)
        return eval(right, self.scope | bound)


def free_names(text):
    nodes = list(ast.walk(ast.parse(text)))
    bound = {x.target.id for x in nodes if isinstance(x, ast.comprehension)}
    return {x.id for x in nodes if isinstance(x, ast.Name)} - bound


def worked_through(steps, arguments):
    """The last step's left side. A step that restates a symbol must agree with the earlier ones."""
    scope, restated = FUNCTIONS | arguments, []
    for step in steps:
        left, right = step["text"].split(" = ", 1)
        name, _, indices = left.removesuffix("]").partition("[")
        pattern = indices.split(", ") if indices else []
        unknown = free_names(right) - scope.keys() - {x.partition(" ")[0] for x in pattern}
        assert not unknown, f"{step['text']} uses {unknown}, which no earlier step gives"
        is_again = step["role"] in ("next", "closed", "restated")
        assert (name in scope) == is_again, f"{name} has two meanings, or none"
        if not pattern:
            value = eval(right, scope)
            np.testing.assert_allclose(value, scope.get(name, value), 1e-7, 1e-10, err_msg=left)
            scope[name] = value
        elif step["role"] in ("closed", "restated"):
            restated.append((left, scope[name], (pattern, right)))
        else:
            scope.setdefault(name, Quantity(scope)).equations.append((pattern, right))
    for (left, quantity, equation), k in itertools.product(restated, range(3)):
        index = (k,) * len(equation[0]) if len(equation[0]) > 1 else k
        got, want = quantity.by(equation, index), quantity[index]
        np.testing.assert_allclose(got, want, 1e-7, 1e-10, err_msg=left)
    return scope[name]
