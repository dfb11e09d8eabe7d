"""Python's numbers among the arguments: whether tracing them keeps their meaning.

Under plain `jax.grad`, `stop - start` of two Python floats is done in 64 bits. Traced, it is done
in 32, and a new value needs no new compilation. So what a program computes from such arguments
alone is done on the host in both widths, and they are traced only at values where the two agree.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.ir.table import TABLE

_TOLERANCE = 64 * float(np.finfo(np.float32).eps)
#: About two thirds of a float32's digits; and the rows of an array that are looked at.
_STEP_TOLERANCE, _SAMPLES = 3e-5, 16
_CANCELLING = frozenset(("add", "sub", "rem", "eq", "ne", "ge", "gt", "le", "lt"))
_WIDER: dict[str, Any] = {"f": np.float64, "i": np.int64, "b": np.bool_}


def is_wide(kind: type) -> bool:
    """Whether Python or NumPy computes with such a number in 64 bits or more."""
    return issubclass(kind, float | int | np.int64)


def is_too_fine(leaf: Any) -> bool:
    """Whether JAX's type would lose digits of the steps in a NumPy array, as of time stamps."""
    if (
        type(leaf) is not np.ndarray
        or leaf.dtype.char not in "dlq"
        or not (leaf.ndim and leaf.size)
    ):
        return False
    if (narrow := jax.dtypes.canonicalize_dtype(leaf.dtype)) == leaf.dtype or len(leaf) < 2:
        return False
    stride = max(1, len(leaf) // _SAMPLES)
    sample, following = leaf[:-1:stride], leaf[1::stride]
    with np.errstate(all="ignore"):
        lost, steps = (np.abs(x - sample).max(0) for x in (sample.astype(narrow), following))
        return bool(np.any((lost > _STEP_TOLERANCE * steps) & (steps > 0)))


def _needs_digits(jaxpr: Any, series: Collection[int], arrays: Collection[int]) -> bool:
    """Whether NumPy may add or subtract some `series` before any of JAX's `arrays` joins in."""

    def reached(sources: Collection[int]) -> list[tuple[str, bool]]:
        flags = [k in sources for k in range(len(jaxpr.in_avals))]
        ops = capture("f", jaxpr, [None] * len(flags), flags).body.walk()
        return [(op.kind, any(x.active for x in op.args)) for op in ops]

    if any(jaxpr.in_avals[k].dtype.kind == "i" for k in series):
        return True
    pairs = zip(reached(series), reached(arrays), strict=True)
    return any(kind in _CANCELLING and own and not other for (kind, own), (_, other) in pairs)


def _divided(a: Any, b: Any) -> Any:
    return (_FOLDS["quotient"] if a.dtype.kind == "i" else np.divide)(a, b)


def _same(x: Any) -> Any:
    return x


#: The primitives that Python's operators and built-in functions become.
_FOLDS: dict[str, Any] = {
    kind: TABLE[kind].fold
    for kind in """abs add and ceil eq floor ge gt integer_pow le lt max min mul ne neg not or pow
        quotient rem sign sub xor""".split()
} | {
    "convert_element_type": _same,
    "div": _divided,
    "name": _same,
    "reshape": _same,
    "round": np.rint,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": np.right_shift,
    "square": np.square,
}


class _Number(NamedTuple):
    """A step's place in the list, and the types of the arguments that it depends on."""

    place: int
    sources: frozenset[type]


class _Step(NamedTuple):
    fold: Callable[..., Any]
    operands: list[int]
    dtype: Any
    is_checked: bool


@dataclass
class Arithmetic:
    """What a jaxpr computes from its Python numbers alone."""

    #: For each of those, its dtype in the jaxpr.
    dtypes: list[Any] = field(default_factory=list)
    steps: list[_Step] = field(default_factory=list)
    #: An integer bounds a loop or is returned, and so serves better as a Python integer.
    wants_integers: bool = False
    #: An array that `is_too_fine` is needed with all its digits.
    wants_series: bool = False
    _passed: list[Any] | None = None

    @classmethod
    def of(cls, jaxpr: Any, kinds: Mapping[int, type], varied: Collection[int]) -> "Arithmetic":
        """`kinds` has the type of each input that is a Python number or a series, by its position.

        The `varied` inputs are JAX's arrays, whatever the caller gave.
        """
        found, inputs = cls(), jaxpr.in_avals
        series = [k for k, kind in kinds.items() if kind is np.ndarray]
        found.wants_series = bool(series) and _needs_digits(jaxpr, series, varied)
        kinds = {k: kind for k, kind in kinds.items() if is_wide(kind)}
        known = {k: _Number(n, frozenset([kinds[k]])) for n, k in enumerate(kinds)}
        found.dtypes = [inputs[k].dtype for k in kinds]
        results = found._follow(jaxpr, [known.get(k) for k in range(len(inputs))]) if kinds else []
        found._note(results)
        return found

    def is_exact(self, numbers: Sequence[Any]) -> bool:
        """Whether JAX's widths give what Python's would, for these values of the numbers."""
        if self.wants_series:
            return False
        numbers = [x for x in numbers if is_wide(type(x))]
        if numbers != self._passed:
            if not self._agrees_at(numbers):
                return False
            self._passed = numbers
        return True

    def _agrees_at(self, numbers: Sequence[Any]) -> bool:
        with np.errstate(all="ignore"):
            wide = [_WIDER[dtype.kind](x) for x, dtype in zip(numbers, self.dtypes, strict=True)]
            narrow = list(map(_narrowed, wide, self.dtypes))
            if not all(map(_agree, narrow, wide)):
                return False
            for fold, operands, dtype, is_checked in self.steps:
                narrow.append(_narrowed(fold(*(narrow[k] for k in operands)), dtype))
                wide.append(fold(*(wide[k] for k in operands)).astype(_WIDER[dtype.kind]))
                # Where a result is first not finite, Python raises, as it does at 1 / 0.
                is_lost = not np.isfinite(wide[-1]) and all(np.isfinite(wide[k]) for k in operands)
                if is_checked and (is_lost or not _agree(narrow[-1], wide[-1])):
                    return False
        return True

    def _note(self, numbers: Sequence[_Number | None]) -> None:
        self.wants_integers |= any(x and int in x.sources for x in numbers)

    def _step(self, fold: Any, operands: Sequence[_Number | None], aval: Any) -> _Number | None:
        known, dtype = [x for x in operands if x], getattr(aval, "dtype", None)
        is_number = isinstance(dtype, np.dtype) and dtype.char in "?ilqfd" and not aval.shape
        if len(known) < len(operands) or not is_number:
            return None
        sources = frozenset[type]().union(*(x.sources for x in known))
        self.steps.append(_Step(fold, [x.place for x in known], dtype, bool(sources)))
        return _Number(len(self.dtypes) + len(self.steps) - 1, sources)

    def _follow(self, closed: Any, args: Sequence[_Number | None]) -> list[_Number | None]:
        """The results that are numbers. `args` may leave out the last inputs."""
        jaxpr, _ = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args, strict=False))

        def read(atom: Any) -> _Number | None:
            if not isinstance(atom, core.Literal):
                return env.get(atom)
            # A literal keeps all the digits that Python gave it.
            number = atom.val if isinstance(atom.val, float | int) else np.asarray(atom.val)[()]
            aval: Any = atom.aval
            return self._step(lambda: _WIDER[aval.dtype.kind](number), [], aval)

        for eqn in _live(jaxpr):
            known = [isinstance(x, core.Literal) or env.get(x) for x in eqn.invars]
            if all(known) or (any(known) and any(core.jaxprs_in_params(eqn.params))):
                results = self._equation(eqn, list(map(read, eqn.invars)))
                env.update(zip(eqn.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, args: list[_Number | None]) -> list[_Number | None]:
        name, params = eqn.primitive.name, eqn.params
        if name in _FOLDS:
            fold = partial(_FOLDS[name], **params) if name == "integer_pow" else _FOLDS[name]
            return [self._step(fold, args, eqn.outvars[0].aval)]
        if name == "cond":
            arms = [self._follow(arm, args[1:]) for arm in params["branches"]]
            columns = zip(eqn.outvars, *arms, strict=True)
            return [self._step(_FOLDS["select_n"], [args[0], *xs], v.aval) for v, *xs in columns]
        if not any(x and x.sources for x in args):
            return []
        if name == "scan":
            self._follow(params["jaxpr"], args[: compat.scan_counts(params)[0]])
        elif name == "while":
            tested = params["cond_nconsts"]
            self._note(args)
            self._follow(params["cond_jaxpr"], args[:tested])
            self._follow(params["body_jaxpr"], args[tested : tested + params["body_nconsts"]])
        called = params.get("jaxpr") if name != "scan" else None
        if (called := called or params.get("call_jaxpr")) is not None:
            is_direct = len(compat.open_jaxpr(called)[0].invars) == len(args)
            return self._follow(called, args) if is_direct else []
        return []


def _live(jaxpr: Any) -> list[Any]:
    def variables(atoms: Sequence[Any]) -> set[Any]:
        return {x for x in atoms if not isinstance(x, core.Literal)}

    needed, found = variables(jaxpr.outvars), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed |= variables(eqn.invars)
            found.append(eqn)
    return found[::-1]


def _narrowed(x: Any, dtype: Any) -> Any:
    """XLA has no numbers between zero and the smallest normal one."""
    x = x.astype(dtype)
    return 0 * x if dtype == np.float32 and abs(x) < 2.0**-126 else x


def _agree(narrow: Any, wide: Any) -> bool:
    if narrow == wide or wide != wide:
        return bool(narrow == wide or narrow != narrow)
    return isinstance(wide, float) and bool(abs(narrow - wide) <= _TOLERANCE * abs(wide))
