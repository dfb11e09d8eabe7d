"""Gates where a derivative is zero in the limit, and JAX's formula for it gives 0 * inf."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.compiler.analysis.linearity import linear_in, summands
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable, is_finite, uniform
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.compiler.ir.ops.kept import log_terms
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.canonicalize.stable import is_shifted


def _is_shifted_sum(x: Value, depth: int = 6) -> bool:
    """A sum whose largest term is shifted to 1, and so is zero only if all are impossible."""
    if power := x.made_by("exp"):
        return is_shifted(power.args[0])
    if (op := x.op) is None or not depth:
        return False
    terms = [y for y in (op.args if op.kind == "abs" else summands(op)) if uniform(y) != 0]
    return bool(terms) and all(_is_shifted_sum(term, depth - 1) for term in terms)


def _has_no_zero(x: Value) -> bool:
    return uniform(x) not in (None, 0) or (foldable(x) and bool(x.const.all()))


def _is_of_products(x: Value, depth: int = 6) -> bool:
    """If a product of variables is infinite, so is a factor's derivative, and no gate helps."""
    if (op := x.op) is None or op.regions or not depth:
        return False
    varying = [y for y in op.args if y.active]
    if len(definition(op).scales) == len(varying) == 2:
        return True
    is_linear = linear_in(op, varying) is not None
    is_plain = all(y.active or is_finite(y) for y in op.args)
    return is_linear and is_plain and all(_is_of_products(y, depth - 1) for y in varying)


def _needs_gate(term: Value) -> bool:
    return term.active and not _is_of_products(term)


def gated_at_limits(b: Builder, op: Op) -> Sequence[Value] | None:
    """An impossible term of a sum in log space has no derivative, and nor has x ** 0."""
    if op.kind == "log" and op.args[0].active and _is_shifted_sum(x := op.args[0]):
        return [b.emit("log", b.emit("gate", b.emit("ne", x, 0), x))]
    if op.kind == "pow" and op.args[0].active and not _has_no_zero(op.args[1]):
        has_derivative = b.emit("or", *(b.emit("ne", x, 0) for x in op.args))
        return [b.emit("pow", b.emit("gate", has_derivative, op.args[0]), op.args[1])]
    if isinstance(op, Opaque) and any(x.active for x in op.results) and (terms := log_terms(op)):
        args = [b.emit("gate", b.emit("ne", x, -np.inf), x) if _needs_gate(x) else x for x in terms]
        return b.append(replace(op, args=[*args, *op.args[len(args) :]]))
    return None
