"""Local rewrites: each replaces one value that a pattern matches, at a site with a switch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from workbench.compiler.calculus.rules import Rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite.context import Context
from workbench.compiler.rewrite.decisions import Decision
from workbench.compiler.rewrite.patterns import Pattern, built, matches, parsed


class Match(NamedTuple):
    """An operation that a pattern has matched, while `region` is being copied to `b`."""

    op: Op
    b: Builder
    region: Region
    context: Context


class Proposal(NamedTuple):
    """A replacement, which is built only if it is chosen. It is broadcast to the value's shape."""

    build: Callable[[Builder], Value]
    #: The seconds without it and with it. A rewrite that is for accuracy has none.
    seconds: tuple[float, float] | None = None


#: From a match and the pattern's variables by name, to a proposal; or to None, if it does not hold.
Propose = Callable[..., Proposal | None]


class LocalRewrite(NamedTuple):
    pattern: Pattern
    propose: Propose
    rule: Rule
    switch: Decision[bool]
    #: The first word of its sites' names, if that is not the kind of the operation.
    prefix: str | None = None
    #: The choice for a proposal that has no seconds.
    default: bool = True


def replacing_by(pattern: Pattern) -> Propose:
    """Proposes this formula wherever a float is matched."""

    def propose(match: Match, /, **bound: Value) -> Proposal:
        return Proposal(lambda b: built(b, pattern, bound, match.op.result.dtype))

    return _of_floats(propose)


def _of_floats(propose: Propose) -> Propose:
    def checked(match: Match, /, **bound: Value) -> Proposal | None:
        return propose(match, **bound) if match.op.result.type.is_float else None

    return checked


class LocalRewrites(list[LocalRewrite]):
    """The rewrites of one pass. An operation gets the first that proposes anything."""

    def on(
        self, pattern: str, rule: Rule, switch: Decision[bool], prefix: str | None = None
    ) -> Callable[[Propose], Propose]:
        """A decorator that adds a rewrite of floats."""

        def add(propose: Propose) -> Propose:
            self.append(LocalRewrite(parsed(pattern), _of_floats(propose), rule, switch, prefix))
            return propose

        return add

    def run(self, region: Region, context: Context) -> Region | None:
        return if_rewritten(region, partial(self._replaced, region, context))

    def _replaced(self, region: Region, context: Context, b: Builder, op: Op) -> list[Value] | None:
        for each in self if len(op.results) == 1 else ():
            for bound in matches(each.pattern, op.result, {}):
                if proposal := each.propose(Match(op, b, region, context), **bound):
                    return _if_chosen(each, proposal, context, b, op)
        return None


def _if_chosen(
    rewrite: LocalRewrite, proposal: Proposal, context: Context, b: Builder, op: Op
) -> list[Value] | None:
    site = fingerprint(rewrite.prefix or op.kind, [op])
    if proposal.seconds is None:
        is_chosen = context.decide(rewrite.switch, site, rewrite.default, at=op)
    else:
        old, new = map(Estimate, proposal.seconds)
        is_chosen = context.weigh(rewrite.switch, op, old, new, site)
    if not is_chosen:
        return None
    x = proposal.build(b)
    x = x if x.shape == op.result.shape else b.broadcast(x, op.result.shape)
    context.rewrote(rewrite.rule, op, side_of(op.result), side_of(x), site=site)
    return [x]
