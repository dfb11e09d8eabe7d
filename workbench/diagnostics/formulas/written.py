"""A function as its user wrote it, from which its equations and their derivatives are made."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import jax
import numpy as np
import sympy

from workbench.api.calls import Number, is_wrapper
from workbench.api.guards.checks import Guards
from workbench.api.subject import Subject
from workbench.api.traced import trace
from workbench.compiler.frontend.data_names import name_data
from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.frontend.python.loops import keeping_loops
from workbench.compiler.ir.nodes import Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.diagnostics.formulas.arrays import SMALL
from workbench.diagnostics.formulas.derivation import Equations, Gradient
from workbench.diagnostics.formulas.terms import NoFormula

#: A program of more operations gets no derivation.
MOST_OPERATIONS = 1000


@contextmanager
def _by_sympy() -> Iterator[None]:
    """SymPy refuses some things that a program may do, such as comparing with a NaN."""
    try:
        yield
    except NoFormula:
        raise
    except (ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise NoFormula(f"SymPy cannot work with it ({type(error).__name__})") from error


def _parameters(f: Any) -> list[str]:
    """One that is static has no symbol, but nothing else may have its name."""
    with suppress(TypeError, ValueError):
        return list(inspect.signature(f).parameters)
    return []


def _as_array(leaf: Any) -> Any:
    """A formula needs none of the care that keeps Python's integers exact."""
    return leaf.value if isinstance(leaf, Number) and leaf.kind is int else leaf


class Written:
    """The function with all of Python's loops kept, and its numbers as symbols where they can be.

    Nothing is traced until it is asked for.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject, self._x64, self._guards = subject, jax.enable_x64.value, Guards.on(subject.f)
        #: For each parameter, the argument that it is part of; and those that are whole numbers.
        self._positions: dict[Value, int | None] = {}
        self._counts: dict[Value, int] = {}

    def _region(self) -> Region:
        call = self._subject.call
        if self._subject.argnums is None:
            raise NoFormula("no argument is differentiated")
        if changed := self._guards.changed():
            raise NoFormula(
                f"{next(iter(changed.values())).label} has changed since it was explained"
            )
        for numbers in dict.fromkeys([tuple(call.numbers), tuple(call.floats), ()]):
            with suppress(Exception), keeping_loops():
                return self._capture(
                    *jax.tree.map(_as_array, call.wrapped(numbers), is_leaf=is_wrapper)
                )
        raise NoFormula("it cannot be traced")

    def _capture(self, args: Any, kwargs: Any) -> Region:
        subject = self._subject
        traced = trace(subject.f, args, kwargs, subject.positions)
        body = capture("", traced.outline, traced.names, traced.active(subject.positions)).body
        name_data(body, subject.f, SMALL)
        self._positions = dict(zip(body.params, traced.positions, strict=True))
        given = zip(body.params, traced.inputs(args, kwargs), strict=True)
        self._counts = {x: int(own) for x, own in given if not x.shape and x.dtype.kind in "iu"}
        return pruned(Region(body.params, body.ops, body.results[:1]))

    @cached_property
    def equations(self) -> Equations:
        with jax.enable_x64(self._x64), _by_sympy():
            if len(list((region := self._region()).walk())) > MOST_OPERATIONS:
                raise NoFormula(f"it has more than {MOST_OPERATIONS:,} operations")
            return Equations(self._subject.name, region, self._counts, _parameters(self._subject.f))

    def gradients(self) -> Iterator[Gradient]:
        """By each of the differentiated arguments, or each of its elements."""
        equations, varied = self.equations, (x for x in self._positions if x.active)
        with _by_sympy():
            yield from (Gradient(equations, by) for x in varied for by in equations.variables(x))

    def formula(self, by: str | int | None) -> Any:
        equations, x = self.equations, self._parameter(by)
        counts = {equations.symbols[own]: n for own, n in self._counts.items()}
        with _by_sympy():
            found = [Gradient(equations, own).formula(counts) for own in equations.variables(x)]
        is_listed = x.shape and len(found) == x.size
        return sympy.ImmutableDenseNDimArray(found, x.shape) if is_listed else found[0]

    def _parameter(self, by: str | int | None) -> Value:
        floats = [x for x in self._positions if x.type.is_float]
        if by is None:
            by = int(np.ravel(self._subject.argnums or 0)[0]) % len(self._subject.args)
        for x in floats:
            if by in (x.name, self._positions[x]):
                return x
        names = ", ".join(str(x.name) for x in floats)
        raise NoFormula(f"by={by!r} is none of its arguments that hold floats, which are {names}")
