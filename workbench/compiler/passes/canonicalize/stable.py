"""Stable forms: the same function, written so that it neither overflows nor cancels."""

from collections.abc import Callable, Sequence

from workbench.compiler.calculus.rules import Rule, rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite import Context, Pass, switch

STABLE = switch(
    "stable_form", "value", "Replace an expression by its numerically stable form.", prior=0.3
)

#: Given the operands of an operation, it declines, or returns a way to build the replacement.
Match = Callable[..., Callable[[Builder], Value] | None]
FORMS: list[tuple[Rule, str, Match]] = []


def stable_form(name: str, statement: str, *kinds: str) -> Callable[[Match], Match]:
    """A decorator that adds a form for operations of these kinds to the table."""
    entry = rule(name, "stable form", statement)

    def add(match: Match) -> Match:
        FORMS.extend((entry, kind, match) for kind in kinds)
        return match

    return add


def _operand(x: Value | None, kind: str) -> Value | None:
    op = x.made_by(kind) if x is not None else None
    return op.args[0] if op else None


def _beside_one(x: Value) -> Value | None:
    """The y of x = 1 + y."""
    if op := x.made_by("add"):
        for one, y in (op.args, op.args[::-1]):
            if uniform(one) == 1:
                return y
    return None


@stable_form("softplus", "log(1 + exp(x)) = softplus(x)", "log", "log1p")
def _softplus(op: Op) -> Callable[[Builder], Value] | None:
    x = _operand(op.args[0] if op.kind == "log1p" else _beside_one(op.args[0]), "exp")
    return None if x is None else lambda b: b.emit("softplus", x)


@stable_form("log-sigmoid", "log(sigmoid(x)) = -softplus(-x)", "log")
def _log_sigmoid(op: Op) -> Callable[[Builder], Value] | None:
    x = _operand(op.args[0], "sigmoid") or _operand(op.args[0], "logistic")
    return None if x is None else lambda b: b.emit("neg", b.emit("softplus", b.emit("neg", x)))


@stable_form("log-cosigmoid", "log(1 - sigmoid(x)) = -softplus(x)", "log")
def _log_cosigmoid(op: Op) -> Callable[[Builder], Value] | None:
    difference = op.args[0].made_by("sub")
    if difference is None or uniform(difference.args[0]) != 1:
        return None
    x = _operand(difference.args[1], "sigmoid") or _operand(difference.args[1], "logistic")
    return None if x is None else lambda b: b.emit("neg", b.emit("softplus", x))


@stable_form("log1p", "log(1 + x) = log1p(x)", "log")
def _log1p(op: Op) -> Callable[[Builder], Value] | None:
    x = _beside_one(op.args[0])
    return None if x is None else lambda b: b.emit("log1p", x)


@stable_form("expm1", "exp(x) - 1 = expm1(x)", "sub")
def _expm1(op: Op) -> Callable[[Builder], Value] | None:
    left, right = op.args
    if uniform(right) == 1 and (x := _operand(left, "exp")):
        return lambda b: b.emit("exp_minus_one", x)
    if uniform(left) == 1 and (y := _operand(right, "exp")):
        return lambda b: b.emit("neg", b.emit("exp_minus_one", y))
    return None


@stable_form(
    "sigmoid", "k / (1 + exp(-x)) = k·sigmoid(x), exp(x) / (1 + exp(x)) = sigmoid(x)", "div"
)
def _sigmoid(op: Op) -> Callable[[Builder], Value] | None:
    top, power = op.args[0], _beside_one(op.args[1])
    x = _operand(power, "exp")
    if x is None:
        return None
    if top is power:
        return lambda b: b.emit("sigmoid", x)
    if uniform(top) is not None and abs(uniform(top)) <= 1:
        return lambda b: b.emit("mul", top, b.emit("sigmoid", b.emit("neg", x)))
    return lambda b: b.emit("times_sigmoid", top, b.emit("neg", x))


@stable_form("logsumexp", "log(Σ exp(x)) = m + log(Σ exp(x - m)), with m = max(x)", "log")
def _logsumexp(op: Op) -> Callable[[Builder], Value] | None:
    kept = op.args[0]
    total = (_operand(kept, "reshape") or kept).made_by("sum")
    x = _operand(total.args[0], "exp") if total else None
    if total is None or x is None or is_shifted(x):
        return None
    axes = total.params["axes"]

    def build(b: Builder) -> Value:
        top = _finite_shift(b, b.emit("amax", b.emit("stop_gradient", x), axes=axes))
        shift = b.reshape(top, [1 if k in axes else n for k, n in enumerate(x.shape)])
        rest = b.emit("sum", b.emit("exp", b.emit("sub", x, shift)), axes=axes)
        return b.reshape(b.emit("add", top, b.emit("log", rest)), kept.shape)

    return build


@stable_form(
    "logaddexp",
    "log(exp(x) + exp(y)) = m + log(exp(x - m) + exp(y - m)), with m = max(x, y)",
    "log",
)
def _logaddexp(op: Op) -> Callable[[Builder], Value] | None:
    total = op.args[0].made_by("add")
    x, y = (_operand(arg, "exp") for arg in total.args) if total else (None, None)
    if x is None or y is None or is_shifted(x):
        return None

    def build(b: Builder) -> Value:
        top = _finite_shift(b, b.emit("stop_gradient", b.emit("max", x, y)))
        rest = b.emit("add", *(b.emit("exp", b.emit("sub", z, top)) for z in (x, y)))
        return b.emit("add", top, b.emit("log", rest))

    return build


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
    if op.kind in ("add", "sum", "reshape"):
        return all(_is_nonnegative(arg, depth - 1) for arg in op.args)
    return op.kind in ("abs", "exp") or (op.kind == "integer_pow" and op.params["y"] % 2 == 0)


@stable_form("squared-norm", "sqrt(x)² = x, for a sum of squares x", "integer_pow", "mul", "pow")
def _squared_norm(op: Op) -> Callable[[Builder], Value] | None:
    exponent = uniform(op.args[1]) if op.kind == "pow" else op.params.get("y")
    squares = exponent == 2 or (op.kind == "mul" and op.args[0] is op.args[1])
    x = _operand(_operand(op.args[0], "reshape") or op.args[0], "sqrt") if squares else None
    if x is None or not _is_nonnegative(x):
        return None
    return lambda b: b.reshape(x, op.args[0].shape)


def _run(region: Region, context: Context) -> Region | None:
    def replace(b: Builder, op: Op) -> Sequence[Value] | None:
        for entry, kind, match in FORMS:
            if op.kind == kind and op.result.type.is_float and (build := match(op)):
                site = fingerprint(entry.name, [op])
                if not context.decide(STABLE, site, True, at=op):
                    return None
                new = b.broadcast(build(b), op.result.shape)
                context.rewrote(entry, op, side_of(op.result), side_of(new), site=site)
                return [new]
        return None

    return if_rewritten(region, replace)


STABLE_FORMS = Pass(
    "stable forms",
    "Rewrites what would overflow or cancel.",
    _run,
    (STABLE,),
    is_phi_calculus=False,
)
