"""Stable forms: the same function, written so that it neither overflows nor cancels."""

from collections.abc import Callable

from workbench.compiler.analysis.linearity import summands
from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder, unbroadcast
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Value
from workbench.compiler.rewrite import Pass, switch
from workbench.compiler.rewrite.local import LocalRewrites, Match, Proposal, Propose, replacing_by
from workbench.compiler.rewrite.patterns import matches, parsed

STABLE = switch(
    "stable_form", "value", "Replace an expression by its numerically stable form.", prior=0.3
)
REWRITES = LocalRewrites()
_ROOT = parsed("sqrt(x) | reshape(sqrt(x))")


def stable_form(name: str, statement: str, pattern: str) -> Callable[[Propose], Propose]:
    """A decorator that adds a form which a function builds."""
    return REWRITES.on(pattern, rule(name, "stable form", statement), STABLE, prefix=name)


def equations(name: str, *written: str, statement: str | None = None) -> None:
    """Add a form that equations state in full. The trace shows the first, or `statement`."""
    for equation in written:
        before, after = equation.split(" = ")
        stable_form(name, statement or written[0], before)(replacing_by(parsed(after)))


equations("softplus", "log(1 + exp(x)) = softplus(x)", "log1p(exp(x)) = softplus(x)")
equations("log-sigmoid", "log(sigmoid(x)) = -softplus(-x)", "log(logistic(x)) = -softplus(-x)")
equations(
    "log-cosigmoid", "log(1 - sigmoid(x)) = -softplus(x)", "log(1 - logistic(x)) = -softplus(x)"
)
equations("log1p", "log(1 + x) = log1p(x)")
equations(
    "expm1",
    "exp(x) - 1 = exp_minus_one(x)",
    "1 - exp(x) = -exp_minus_one(x)",
    statement="exp(x) - 1 = expm1(x)",
)


@stable_form(
    "sigmoid",
    "k / (1 + exp(-x)) = k·sigmoid(x), exp(x) / (1 + exp(x)) = sigmoid(x)",
    "k / (1 + (power := exp(x)))",
)
def _sigmoid(match: Match, k: Value, power: Value, x: Value) -> Proposal:
    if k is power:
        return Proposal(lambda b: b.emit("sigmoid", x))
    if uniform(k) is not None and abs(uniform(k)) <= 1:
        return Proposal(lambda b: b.emit("mul", k, b.emit("sigmoid", b.emit("neg", x))))
    return Proposal(lambda b: b.emit("times_sigmoid", k, b.emit("neg", x)))


@stable_form(
    "logsumexp",
    "log(Σ exp(x)) = m + log(Σ exp(x - m)), with m = max(x)",
    "log(total := sum(exp(x))) | log(reshape(total := sum(exp(x))))",
)
def _logsumexp(match: Match, total: Value, x: Value) -> Proposal | None:
    assert total.op is not None
    axes = total.op.params["axes"]

    def build(b: Builder) -> Value:
        top = _finite_shift(b, b.emit("amax", b.emit("stop_gradient", x), axes=axes))
        shift = b.reshape(top, [1 if k in axes else n for k, n in enumerate(x.shape)])
        rest = b.emit("sum", b.emit("exp", b.emit("sub", x, shift)), axes=axes)
        shape = unbroadcast(match.op.args[0]).shape
        return b.reshape(b.emit("add", top, b.emit("log", rest)), shape)

    return None if is_shifted(x) else Proposal(build)


@stable_form(
    "logaddexp",
    "log(exp(x) + exp(y)) = m + log(exp(x - m) + exp(y - m)), with m = max(x, y)",
    "log(exp(x) + exp(y))",
)
def _logaddexp(match: Match, x: Value, y: Value) -> Proposal | None:
    def build(b: Builder) -> Value:
        top = _finite_shift(b, b.emit("stop_gradient", b.emit("max", x, y)))
        rest = b.emit("add", *(b.emit("exp", b.emit("sub", z, top)) for z in (x, y)))
        return b.emit("add", top, b.emit("log", rest))

    return None if is_shifted(x) and is_shifted(y) else Proposal(build)


@stable_form(
    "squared-norm",
    "sqrt(x)² = x, for a sum of squares x",
    "(root ** 2) | (root * root)",
)
def _squared_norm(match: Match, root: Value) -> Proposal | None:
    for bound in matches(_ROOT, root, {}):
        if _is_nonnegative(x := bound["x"]):
            return Proposal(lambda b: b.reshape(x, root.shape))
    return None


def _finite_shift(b: Builder, top: Value) -> Value:
    return b.emit("select", b.emit("is_finite", top), top, 0)


def is_shifted(x: Value) -> bool:
    """Whether x is already some y minus a maximum."""
    op = x.made_by("sub")
    level = [op.args[1]] if op else []
    for _ in range(8):
        if any(value.made_by("amax", "max") for value in level):
            return True
        level = [arg for value in level if value.op is not None for arg in value.op.args]
    return False


def _is_nonnegative(x: Value, depth: int = 4) -> bool:
    op = x.op
    if op is None or not depth:
        return uniform(x) is not None and uniform(x) >= 0
    if op.kind in ("mul", "dot") and op.args[0] is op.args[1]:
        summed, batch = op.params.get("dims", (((), ()), ((), ())))
        whole = len(summed[0]) + len(batch[0]) == len(op.args[0].shape)
        return op.kind == "mul" or (whole and summed[0] == summed[1] and batch[0] == batch[1])
    if terms := summands(op):
        return all(_is_nonnegative(term, depth - 1) for term in terms)
    return op.kind in ("abs", "exp") or (op.kind == "integer_pow" and op.params["y"] % 2 == 0)


STABLE_FORMS = Pass(
    "stable forms",
    "Rewrites what would overflow or cancel.",
    REWRITES.run,
    (STABLE,),
    is_phi_calculus=False,
)
