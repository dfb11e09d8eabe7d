"""Values in log space as log(mantissa) + Σ terms, so that a log-sum-exp becomes a product.

That is an identity for any mantissa, so code that is not of the expected form only gains nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.compiler.ir.builder import Builder, Env, unbroadcast
from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.ir.ops.reductions import subscripts_of


class Term(NamedTuple):
    value: Value
    is_negated: bool = False
    #: It is the logarithm of a factor that was taken out of a mantissa.
    is_scale: bool = False


class Form(NamedTuple):
    """Each part broadcasts to the value's shape."""

    mantissa: Value | None
    terms: tuple[Term, ...]

    def map(self, change: "partial[Value]") -> "Form":
        terms = tuple(x._replace(value=change(x.value)) for x in self.terms)
        return Form(self.mantissa and change(self.mantissa), terms)


def total(b: Builder, terms: Sequence[Term], like: Value) -> Value:
    """The narrowest terms are added first."""
    result = b.full(like.type.with_shape(()), 0)
    for term in sorted(terms, key=lambda x: x.value.size):
        result = b.emit("sub" if term.is_negated else "add", result, term.value)
    return unbroadcast(result)


def _without_pairs(terms: Sequence[Term]) -> tuple[Term, ...]:
    kept: list[Term] = []
    for term in terms:
        if (opposite := term._replace(is_negated=not term.is_negated)) in kept:
            kept.remove(opposite)
        else:
            kept.append(term)
    return tuple(kept)


def _reshaped(b: Builder, old: Shape, new: Shape, x: Value) -> Value:
    """A part of a value that gains or loses axes of length 1."""
    lengths = (own for own, n in zip(x.shape, old, strict=False) if n > 1)
    return b.reshape(x, [next(lengths) if n > 1 else 1 for n in new] if x.size > 1 else ())


def _transposed(b: Builder, axes: Shape, x: Value) -> Value:
    return b.emit("transpose", x, axes=axes) if x.shape else x


def _only_adds_ones(op: Op) -> bool:
    return [n for n in op.args[0].shape if n != 1] == [n for n in op.result.shape if n != 1]


def _length(x: Value, axis: int) -> int:
    return x.shape[axis] if x.shape else 1


def _contracted(b: Builder, x: Value, y: Value, axis: int) -> Value:
    """Σ x·y along an axis, which is kept, as a product of matrices."""
    left, right = ([k for k, n in enumerate(z.shape) if n > 1] for z in (x, y))
    batch = [k for k in left if k in right and k != axis]
    dims = tuple(
        tuple(tuple(map(side.index, axes)) for side in (left, right)) for axes in ([axis], batch)
    )
    narrow = (b.reshape(z, [n for n in z.shape if n > 1]) for z in (x, y))
    order = [*batch, *(k for k in (*left, *right) if (k in left) != (k in right))]
    product = b.emit("dot", *narrow, dims=dims, exact=True)
    product = b.emit("transpose", product, axes=tuple(map(order.index, sorted(order))))
    shape = np.broadcast_shapes(x.shape, y.shape)
    return b.reshape(product, [1 if k == axis else n for k, n in enumerate(shape)])


class Scaler:
    """Copies operations to a builder. `env` has their plain values, and `forms` the others."""

    def __init__(self, b: Builder, env: Env) -> None:
        self.b, self.env = b, env
        self.forms: dict[Value, Form] = {}
        #: The logarithms of the matrices that mantissas are multiplied by. Each column's top is 0.
        self.matrices: list[Value] = []

    def define(self, x: Value, form: Form) -> None:
        b, self.forms[x] = self.b, form
        if form.mantissa is not None:
            scales = total(b, [term for term in form.terms if term.is_scale], x)
            others = total(b, [term for term in form.terms if not term.is_scale], x)
            own = b.emit("add", b.emit("log", form.mantissa), others)
            self.env[x] = b.broadcast(b.emit("add", own, scales), x.shape)

    def form(self, x: Value) -> Form:
        if x in self.forms:
            return self.forms[x]
        plain = unbroadcast(self.env.get(x, x))
        return Form(None, (Term(self.b.reshape(plain, ()) if plain.size == 1 else plain),))

    def apply(self, op: Op) -> None:
        self.b.copy([op], self.env)
        self.b.source = op.source
        if len(op.results) == 1 and op.result.type.is_float and (form := self._form_of(op)):
            self.define(op.result, form)
            if op.kind == "log" and form.mantissa is None:
                self.env[op.result] = self.b.broadcast(
                    total(self.b, form.terms, op.result), op.result.shape
                )

    def _form_of(self, op: Op) -> Form | None:
        b = self.b
        if op.kind in ("add", "sub"):
            left, right = map(self.form, op.args)
            if right.mantissa is not None and (op.kind == "sub" or left.mantissa is not None):
                right = Form(None, (Term(self.env[op.args[1]]),))
            signed = (
                x._replace(is_negated=x.is_negated != (op.kind == "sub")) for x in right.terms
            )
            return Form(left.mantissa or right.mantissa, _without_pairs([*left.terms, *signed]))
        if op.kind == "log":
            return self._logarithm(op)
        if not op.args or op.args[-1] not in self.forms:
            return None
        last = self.forms[op.args[-1]]
        if op.kind == "reshape" and _only_adds_ones(op):
            return last.map(partial(_reshaped, b, op.args[0].shape, op.result.shape))
        if op.kind == "transpose":
            return last.map(partial(_transposed, b, op.params["axes"]))
        if op.kind == "gate" and last.mantissa is not None:
            return last.map(partial(b.emit, "gate", self.env.get(op.args[0], op.args[0])))
        if op.kind == "select" and last.mantissa and self.form(op.args[1]).mantissa:
            return self._selected(op)
        return last if op.kind == "broadcast" else None

    def _selected(self, op: Op) -> Form:
        pick = partial(self.b.emit, "select", unbroadcast(self.env.get(op.args[0], op.args[0])))
        arms = [self.forms[x] for x in op.args[1:]]

        def joint(is_scale: bool) -> Term:
            own = ([x for x in arm.terms if x.is_scale == is_scale] for arm in arms)
            return Term(pick(*(total(self.b, x, op.result) for x in own)), is_scale=is_scale)

        mantissas = (arm.mantissa for arm in arms if arm.mantissa)
        return Form(pick(*mantissas), (joint(False), joint(True)))

    def _logarithm(self, log: Op) -> Form | None:
        """Of a sum of exponentials, or of their product with a matrix."""
        b, x = self.b, log.args[0]
        while (view := x.made_by("abs", "reshape")) and _only_adds_ones(view):
            x = view.args[0]
        if (op := x.made_by("sum")) and (power := op.args[0].made_by("exp")):
            form, shape, axes = self.form(power.args[0]), power.result.shape, op.params["axes"]
        elif (op := x.made_by("dot")) and (found := self._product(op)):
            form, shape, axes = found
        else:
            return None
        if len(axes) > 1 or form.mantissa is None or _length(form.mantissa, axes[0]) == 1:
            return None
        kept = tuple(1 if k in axes else n for k, n in enumerate(shape))
        return self._summed(form, axes[0]).map(partial(_reshaped, b, kept, log.result.shape))

    def _product(self, dot: Op) -> tuple[Form, Shape, Shape] | None:
        """exp(z)·P is the sum of exp(z + log(P)), along a last axis."""
        b, (*sides, out) = self.b, subscripts_of(dot)
        order = [*out, *(index for index in sides[0] if index not in out)]
        sizes = dict(
            zip((*sides[0], *sides[1]), (*dot.args[0].shape, *dot.args[1].shape), strict=True)
        )

        def spread(own: list[int], x: Value) -> Value:
            if not x.shape:
                return x
            lengths = dict(zip(own, x.shape, strict=True))
            x = b.emit("transpose", x, axes=tuple(own.index(k) for k in order if k in own))
            return b.reshape(x, [lengths.get(k, 1) for k in order])

        for k, power in enumerate(x.made_by("exp") for x in dot.args):
            if power and len(order) == len(out) + 1 and self.form(power.args[0]).mantissa:
                form, other = (
                    self.form(power.args[0]).map(partial(spread, sides[k])),
                    dot.args[1 - k],
                )
                matrix = Term(spread(sides[1 - k], b.emit("log", self.env.get(other, other))))
                return (
                    form._replace(terms=(*form.terms, matrix)),
                    tuple(map(sizes.__getitem__, order)),
                    (len(out),),
                )
        return None

    def _below_top(self, x: Value, axis: int) -> tuple[Value, Value]:
        """`x` less its largest entry along an axis, and that entry, which has no derivative."""
        b = self.b
        top = b.emit("amax", b.emit("stop_gradient", x), axes=(axis,))
        top = b.emit("select", b.emit("is_finite", top), top, 0)
        top = b.reshape(top, [1 if k == axis else n for k, n in enumerate(x.shape)])
        return b.emit("sub", x, top), top

    def _summed(self, form: Form, axis: int) -> Form:
        b, weights = self.b, form.mantissa
        assert weights is not None
        along = [x for x in form.terms if _length(x.value, axis) > 1]
        across = [
            x for x in along if np.broadcast_shapes(x.value.shape, weights.shape) != weights.shape
        ]
        terms = [x for x in form.terms if x not in along]
        if before := [x for x in along if x not in across]:
            below, top = self._below_top(total(b, before, weights), axis)
            weights = b.emit("mul", weights, b.emit("exp", below))
            terms.append(Term(top, is_scale=True))
        kept = [1 if k == axis else n for k, n in enumerate(weights.shape)]
        mass = b.reshape(b.emit("sum", weights, axes=(axis,)), kept)
        if not across:
            return Form(None, (*terms, Term(b.emit("log", mass), is_scale=True)))
        below, top = self._below_top(total(b, across, weights), axis)
        self.matrices.append(below)
        mass = b.emit("stop_gradient", mass)
        mass = b.emit("select", b.emit("eq", mass, 0), 1, mass)
        mantissa = b.emit("div", _contracted(b, weights, b.emit("exp", below), axis), mass)
        return Form(mantissa, (*terms, Term(top), Term(b.emit("log", mass), is_scale=True)))
