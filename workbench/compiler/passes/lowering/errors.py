"""Checks that raise at run time, moved to the end of the program.

A call to the host ends a kernel. So where a check stood, the program only notes that it has failed,
and goes on. That is safe since indices are always in bounds, and a loop with no limit then stops.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from workbench.compiler.frontend.equinox import raising_function
from workbench.compiler.ir.bounds import limits
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant, foldable
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Op, Opaque, Region, Value
from workbench.compiler.rewrite import Context, Pass
from workbench.runtime.raising import after_check

#: A loop whose only limit is a larger constant counts as having none.
_LARGEST_LIMIT = 2**24


class _Check(NamedTuple):
    """If any of `flags` holds, `fail` raises the error with the largest of these numbers."""

    flags: Value
    numbers: Value
    fail: Callable[[Any], Any]


def _call_in(op: Op) -> Op | None:
    """The call that raises, if `op` is a branch between that and its operands."""
    is_choice = isinstance(op, Branch) and op.args[0].dtype == BOOL and not op.regions[0].ops
    return next(filter(raising_function, op.regions[1].ops), None) if is_choice else None


def _may_hang(op: Op) -> bool:
    if not isinstance(op, Loop) or op.length is not None:
        return False
    return all(foldable(x) and x.const > _LARGEST_LIMIT for _, x in limits(op))


def _by_member(flag: Value, number: Value, fail: Callable[[Any], Any]) -> _Check:
    """Each member of a batch keeps its own flag, so that the members stay independent."""
    test, largest = flag.made_by("any_member", "any"), number.made_by("amax")
    flags = test.args[0] if test else flag
    is_each = largest is not None and largest.args[0].shape == flags.shape
    return _Check(flags, largest.args[0] if largest and is_each else number, fail)


def _is_concerned(op: Op) -> bool:
    return any(_call_in(x) or _may_hang(x) for x in Region([], [op], []).walk())


def _copied(b: Builder, region: Region, env: Env, failed: Value) -> tuple[list[_Check], Value]:
    """Append `region` less its checks. Returns those, and whether any so far has `failed`."""
    found = []
    for op in region.ops:
        b.source = op.source
        if (call := _call_in(op)) and (fail := raising_function(call)):
            flag, number = (env.get(x, x) for x in (op.args[0], *call.args))
            passed = zip(op.results, op.regions[0].results, strict=True)
            env |= {x: env.get(own, own) for x, own in passed}
            found.append(_by_member(flag, number, fail))
            failed = b.emit("or", failed, flag)
        elif isinstance(op, Loop | Branch) and _is_concerned(op):
            through = _through_loop if isinstance(op, Loop) else _through_branch
            checks, failed = through(b, op, env, failed)
            found += checks
        else:
            b.copy([op], env)
    return found, failed


def _ports(checks: Sequence[_Check]) -> list[Value]:
    return [x for check in checks for x in check[:2] if x is check.flags or not x.is_const]


def _renamed(checks: Sequence[_Check], ports: Sequence[Value]) -> list[_Check]:
    rest = iter(ports)
    return [
        _Check(next(rest), x.numbers if x.numbers.is_const else next(rest), x.fail) for x in checks
    ]


def _through_loop(b: Builder, loop: Any, env: Env, failed: Value) -> tuple[list[_Check], Value]:
    """The loop also carries each check as it was when it first failed."""
    inner, count, has_failed = b.nested(), loop.carried, Value(failed.type)
    params = [x.fresh() for x in loop.body.params]
    env |= zip(loop.body.params, params, strict=True)
    checks, fails = _copied(inner, loop.body, env, has_failed)
    entries, nexts = [x.fresh() for x in _ports(checks)], [fails]
    for new, old in zip(checks, _renamed(checks, entries), strict=True):
        nexts.append(inner.emit("or", old.flags, new.flags))
        if not new.numbers.is_const:
            is_set = old.flags if new.numbers.shape else _any(inner, old.flags)
            nexts.append(inner.emit("select", is_set, old.numbers, new.numbers))
    args, results = ([env.get(x, x) for x in own] for own in (loop.args, loop.body.results))
    if _may_hang(loop):
        args[0] = b.emit("and", args[0], b.emit("not", failed))
        results[0] = inner.emit("and", results[0], inner.emit("not", fails))

    def with_more(own: list[Value], more: Sequence[Value]) -> list[Value]:
        return [*own[:count], *more, *own[count:]]

    exits, news = [x.fresh() for x in (failed, *entries)], [x.fresh() for x in loop.results]
    body = inner.finish(with_more(params, [has_failed, *entries]), with_more(results, nexts))
    args = with_more(args, [failed, *(b.full(x.type, 0) for x in entries)])
    carried = count + len(exits)
    b.append(
        replace(loop, args=args, regions=[body], results=with_more(news, exits), carried=carried)
    )
    env |= zip(loop.results, news, strict=True)
    return _renamed(checks, exits[1:]), exits[0]


def _through_branch(b: Builder, branch: Any, env: Env, failed: Value) -> tuple[list[_Check], Value]:
    """A check in an arm that is not taken has not failed."""
    pairs = [(b.nested(), arm) for arm in branch.regions]
    found = [_copied(inner, arm, env, failed) for inner, arm in pairs]
    arms = []
    for (inner, arm), (own, fails) in zip(pairs, found, strict=True):
        ports = (
            x if each is own else inner.full(x.type, 0) for each, _ in found for x in _ports(each)
        )
        arms.append(inner.finish([], [*arm.results, fails, *ports], env))
    index, results = env.get(branch.args[0], branch.args[0]), [x.fresh() for x in arms[0].results]
    results = b.append(replace(branch, args=[index], regions=arms, results=results))
    env |= zip(branch.results, results, strict=False)
    fails, *ports_out = results[len(branch.results) :]
    return _renamed([x for own, _ in found for x in own], ports_out), fails


def _any(b: Builder, flags: Value) -> Value:
    return b.emit("any", flags, axes=tuple(range(len(flags.shape))))


def _run(region: Region, context: Context) -> Region | None:
    if context.kernels_obstacle or not any(map(_call_in, region.walk())):
        return None
    b, env = Builder(), Env()
    checks, _ = _copied(b, region, env, constant(False, BOOL))
    results = [env.get(x, x) for x in region.results]
    operands = []
    for flags, numbers, _ in checks:
        if numbers.shape:
            own = b.emit("select", flags, numbers, constant(0, numbers.dtype))
            numbers = b.emit("amax", own, axes=tuple(range(len(own.shape))))
        operands += [_any(b, flags), numbers]
    apply = partial(after_check, [check.fail for check in checks])
    checked = Opaque(
        args=[*operands, *results],
        results=[x.fresh() for x in results],
        primitive="checked",
        apply=apply,
        identity=apply,
    )
    return b.finish(region.params, b.append(checked))


ERRORS = Pass("errors", "Moves the checks that raise at run time to the end.", _run)
