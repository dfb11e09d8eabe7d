"""`check`: trying a user's rule or pass on generated programs, at hard values."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from workbench.api.subject import Subject
from workbench.compiler.cost import target
from workbench.compiler.ir.builder import rewritten
from workbench.compiler.ir.emit import emit
from workbench.compiler.ir.nodes import Program, Region
from workbench.compiler.ir.verify import verify
from workbench.compiler.passes import order
from workbench.compiler.pipeline.compilation import Compilation
from workbench.compiler.rewrite import Context, Pass
from workbench.compiler.rewrite.driver import settled
from workbench.config import Config, unknown
from workbench.extend import generating
from workbench.extend.comparing import differences, is_ever_finite
from workbench.extend.generating import SIDE
from workbench.extend.rules import Written, pass_of
from workbench.runtime.tangents import is_real

#: The plainest come first, so that a counterexample has them if it can.
HARD_VALUES = tuple(
    sign * float(x)
    for x in (1.0, 2, 0.5, 0, 3.7, 0.1, 20, 1e-4, 88, 100, 700, 1e4, 1e-10, 1e10, 1e-30, 1e30)
    for sign in (1, -1)
)
_POINTS, _MOST_NUMBERS = 1024, 10**6
#: The search ends with so many programs, or so many in a row that are no more.
_MOST_PROGRAMS, _PATIENCE = 12, 3000


@dataclass(frozen=True)
class Counterexample:
    """A program, and arguments at which a pass changes its result."""

    phase: Literal["value", "derivative", "error"]
    #: The Python of the program as it was, and as the pass left it. An error leaves its message.
    program: str
    rewritten: str
    args: dict[str, Any] = field(default_factory=dict)
    #: The argument whose derivative differs.
    by: str | None = None
    expected: Any = None
    got: Any = None
    #: The choice that the pass was made to take.
    decisions: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        before, after = ("    " + x.replace("\n", "\n    ") for x in (self.program, self.rewritten))
        chosen = "".join(
            f"With {key}={x!r}: " for key, x in self.decisions.items() if x is not True
        )
        if self.phase == "error":
            return f"{chosen}On\n{before}\nthe pass fails:\n{after}"
        with np.printoptions(threshold=12, precision=9):
            at = ", ".join(f"{name} = {x!s}" for name, x in self.args.items())
            what = "value" if self.by is None else f"derivative by {self.by}"
            if self.by is not None and any(np.ndim(x) for x in self.args.values()):
                what += ", of a weighted sum of the results,"
            dtype = next(iter(self.args.values())).dtype
            outcome = f"the {what} should be {self.expected!s}, and is {self.got!s}"
        return f"{chosen}The pass turns\n{before}\ninto\n{after}\nAt {at} in {dtype}, {outcome}."

    __repr__ = __str__


class _Case(NamedTuple):
    #: From a float type to the program in it.
    region: Callable[[Any], Region]
    #: The user's own arguments, if it is their program.
    given: Sequence[Any] | None = None
    #: It may be finite though what the pass replaces is not, as in an arm that is not taken.
    is_whole: bool = False


def check(
    rule_or_pass: Any,
    *,
    programs: Iterable[tuple[Callable[..., Any], Sequence[Any]]] = (),
    values: Sequence[float] = HARD_VALUES,
    seed: int = 0,
) -> Counterexample | None:
    """A small program and arguments at which a rule or a pass is wrong; or None if none is found.

    Every choice of its decisions is tried, for value and derivative, in float64 and float32. It is
    wrong where the original is finite, and the two differ in over half the digits.

    Args:
        rule_or_pass: A `Pass`, the function of a rule, or the name of one that has been added.
        programs: Pairs of a function and its arguments, to try after the generated programs.
        values: The numbers that arguments are drawn from. Narrow them to where the rule is meant.
    """
    if isinstance(values, Mapping):
        raise TypeError("values is one list of numbers, from which every argument is drawn")
    each, numbers = _pass_of(rule_or_pass), np.asarray(values, float).ravel()
    if not numbers.size:
        raise ValueError("values must have a number at the least")
    programs = list(programs)
    if not all(isinstance(x, tuple | list) and len(x) == 2 for x in programs):
        raise TypeError("programs is a list of pairs, such as [(f, (x, y))]")
    # A config takes only the decisions that exist, and these may be of a pass that is not added.
    decisions = [replace(decision) for decision in each.decisions]
    # The first choice is often to do nothing, and it takes every program to find that out.
    choices = [{x.name: own} for x in decisions for own in x.choices[::-1] if own is not False]
    configs = [Config(decisions=x) for x in choices or [{}]]
    own = [x for f, args in programs for x in _own_cases(f, args)]
    finite: dict[bool, bool] = {}
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
        for config in configs:
            for case in (*_generated(each, config), *own):
                if _is_idle(each, config, region := case.region(np.float64)):
                    continue
                if not finite.get(case.is_whole):
                    points = _points(case, region, numbers, seed)
                    finite[case.is_whole] = is_ever_finite(region, points)
                for dtype in (np.float64, np.float32):
                    if found := _tried(each, config, case, dtype, numbers, seed):
                        return found
    if not finite:
        raise ValueError(
            f"{each.name} changes none of the programs that were tried, so nothing was checked. "
            "Give one that it changes, as programs=[(f, args)]"
        )
    if not finite[min(finite)]:
        raise ValueError(
            f"what {each.name} replaces is not finite at any of the values, so nothing was checked"
        )
    return None


def _pass_of(given: Any) -> Pass:
    known = order.current().by_name
    if isinstance(given, Pass):
        return given
    if isinstance(given, str):
        if given not in (added := [x.added.name for x in order.current().added]):
            raise ValueError(unknown("added pass", given, added) if added else "no pass is added")
        return known[given]
    if not callable(given):
        raise TypeError(f"check takes a rule, a Pass or a name, not {type(given).__name__}")
    registered = (each for each in known.values() if each.origin and each.origin.match is given)
    return next(registered, None) or pass_of("the_rule", Written(given, "", True))


def _applied(each: Pass, config: Config, region: Region) -> Region | None:
    context = Context(config, target.current(), stage=each.name)
    has_sites = any(op.regions for op in region.ops)
    after = each.run(settled(rewritten(region), context) if has_sites else region, context)
    if after is not None:
        verify(after := settled(after, context))
        if (old := [x.type for x in region.results]) != (new := [x.type for x in after.results]):
            raise TypeError(f"its results have the types {new}, and not {old}")
    return after


def _is_idle(each: Pass, config: Config, region: Region) -> bool:
    """A pass that fails is not."""
    try:
        after = _applied(each, config, region)
    except Exception:
        return False
    context = Context(config, target.current())
    return after is None or _python(after) == _python(settled(rewritten(region), context))


def _generated(each: Pass, config: Config) -> Iterator[_Case]:
    """Expressions that the pass changes, with no smaller one inside; and then whole programs."""
    found, square, idle = set[Any](), (SIDE, SIDE), 0
    for tree in generating.trees_for(each):
        if len(found) == _MOST_PROGRAMS or (found and (idle := idle + 1) > _PATIENCE):
            break
        if found and any(x.pattern in found for x in tree.walk() if x.args):
            continue
        shape = square if tree.has_arrays else ()
        if (region := tree.sound_region(shape)) and not _is_idle(each, config, region):
            found.add(tree.pattern)
            for own in dict.fromkeys([shape, *[square] * (len(found) == 1)]):
                yield _Case(partial(tree.region, own))
            idle = 0
    yield from (_Case(partial(generating.captured, *x), is_whole=True) for x in generating.PROGRAMS)


def _own_cases(f: Callable[..., Any], args: Sequence[Any]) -> Iterator[_Case]:
    """As it is written, and as the built-in passes leave it."""

    def region(is_simplified: bool, dtype: Any) -> Region:
        def cast(x: Any) -> Any:
            is_float = (
                isinstance(x, float | np.ndarray | jax.Array) and np.asarray(x).dtype.kind == "f"
            )
            return np.asarray(x, dtype) if is_float else x

        with jax.enable_x64(dtype is np.float64):
            subject = Subject(f, jax.tree.map(cast, tuple(args)), 0)
            active = [is_real(x) for x in subject.traced.jaxpr.in_avals]
            compilation = Compilation.start(subject.name, Config(), is_recorded=True)
            compilation.pipeline = order.BUILT_IN
            subject.traced.simplify(compilation, active, alone=False)
        return compilation.body if is_simplified else compilation.record.stages[0].body

    given = [np.asarray(x) for x in jax.tree.leaves(Subject(f, tuple(args), 0).staged)]
    for is_simplified in (False, True):
        yield _Case(cache(partial(region, is_simplified)), given)


def _points(case: _Case, region: Region, numbers: np.ndarray, seed: int) -> list[np.ndarray]:
    """For each parameter, a row for each point. Both float types can hold them exactly."""
    rng, params = np.random.default_rng(seed), region.params
    if case.given is not None:
        count = int(np.clip(_MOST_NUMBERS // sum(x.size for x in params), 1, len(numbers) + 1))
        rows = [np.repeat(x[None], count, 0) for x in case.given]
        # After the user's own point, each has a hard value in one element of each array.
        for row in (x.reshape(count, -1) for x in rows if x.dtype.kind == "f" and x.size):
            row[range(1, count), rng.integers(row.shape[1], size=count - 1)] = numbers[: count - 1]
    else:
        # The later points reach further into the hard values.
        reach = np.linspace(min(4, len(numbers)), len(numbers), _POINTS).astype(int)
        picks = [rng.integers(reach, size=(*x.shape, _POINTS)) for x in params]
        picks = [np.moveaxis(x, -1, 0) for x in picks]
        if len(params) <= 2 and not params[0].shape and len(numbers) ** len(params) <= _POINTS:
            grid = sorted(product(range(len(numbers)), repeat=len(params)), key=max)
            for x, column in zip(picks, zip(*grid, strict=True), strict=True):
                x[: len(grid)] = column
        rows = [numbers[x] for x in picks]
    pairs = zip(rows, params, strict=True)
    return [row.astype(x.dtype) for row, x in pairs]


def _tried(
    each: Pass, config: Config, case: _Case, dtype: Any, numbers: np.ndarray, seed: int
) -> Counterexample | None:
    before, decisions = case.region(dtype), dict(config.decisions)
    points = _points(case, before, numbers, seed)
    exact = before if dtype is np.float64 else case.region(np.float64)
    try:
        if (after := _applied(each, config, before)) is None:
            return None
        found = min(differences(before, after, exact, points), key=lambda x: x.point, default=None)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return Counterexample("error", _python(before), message, decisions=decisions)
    if found is None:
        return None
    names = [str(x.name) for x in before.params]
    by = None if found.position is None else names[found.position]
    expected, got = (x.astype(dtype).squeeze()[()] for x in (found.expected, found.got))
    args = {name: rows[found.point] for name, rows in zip(names, points, strict=True)}
    phase: Any = "value" if by is None else "derivative"
    return Counterexample(
        phase, _python(before), _python(after), args, by, expected, got, decisions
    )


def _python(region: Region) -> str:
    source = emit(Program("f", rewritten(region))).source
    return re.sub(r"return \((.*),\)$", r"return \1", source.partition("\n\n\n")[2].strip())
