"""The sides of a rewrite. Each points at code, from which its formula is read when shown."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from sympy import Expr

from workbench.compiler.calculus.forms import children
from workbench.compiler.calculus.formula import Formula, Name
from workbench.compiler.calculus.reading import FormulaReader, Node
from workbench.compiler.calculus.terms import Terms, postorder
from workbench.compiler.ir.dataflow import dependents
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Carry, Loop, Op, Region, Value
from workbench.compiler.ir.prune import live_carries
from workbench.compiler.ir.table import definition

_MOST_ITEMS = 10
_REST = Formula("name", data=Name(None, None))


class Side(ABC):
    @property
    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """The values or terms that it stands for. Those of a rewrite's two sides are equal."""

    @property
    def measured(self) -> Sequence[Node]:
        """The expressions whose size is its own."""
        return self.nodes

    @abstractmethod
    def _read(self, reader: FormulaReader) -> Formula: ...

    def _reader(self) -> FormulaReader:
        return FormulaReader()

    def formula(self) -> Formula:
        """As deep as fits. What lies deeper is shown by a name."""
        return self.with_reader()[0]

    def with_reader(self) -> tuple[Formula, FormulaReader]:
        """The reader can go on to say what those names stand for."""
        formula = self._read(reader := self._reader())
        defined = reader.definitions
        return Formula("where", (formula, *defined)) if defined else formula, reader

    def original(self, node: Node) -> Node:
        """The program's own value, for one in the formula that is a copy."""
        return node


def _together(items: Sequence[Formula], count: int) -> Formula:
    """The first items of `count`."""
    return items[0] if count == 1 else Formula("tuple", (*items, *[_REST] * (count > len(items))))


def _label(value: Value, like: Value | None = None) -> Formula:
    return Formula("name", data=Name((like or value).name or value.name, value))


@dataclass
class Values(Side):
    """What `values` are computed from. With `names`, they are defined under the names of those."""

    values: Sequence[Value]
    names: Sequence[Value] | None = None
    shows_stops: bool = False

    @property
    def nodes(self) -> Sequence[Value]:
        return self.values

    def _reader(self) -> FormulaReader:
        return FormulaReader(shows_stops=self.shows_stops)

    def _read(self, reader: FormulaReader) -> Formula:
        shown, count = self.values[:_MOST_ITEMS], len(self.values)
        right = _together([reader.fitted(x) for x in shown], count)
        if self.names is None:
            return right
        left = _together(list(map(_label, shown, self.names)), count)
        return Formula("is", (left, right))


def side_of(value: Value) -> Values:
    return Values([value])


@dataclass
class Term(Side):
    terms: Terms
    expr: Expr

    @property
    def nodes(self) -> Sequence[Expr]:
        return [self.expr]

    def _reader(self) -> FormulaReader:
        return FormulaReader(self.terms)

    def _read(self, reader: FormulaReader) -> Formula:
        return reader.fitted(self.expr)


@dataclass
class PartialDerivative(Term):
    """The derivative of a term in `source`, with the other terms in `held` taken as constants."""

    source: Expr
    held: Collection[Expr]

    def _reader(self) -> FormulaReader:
        reader = FormulaReader(self.terms, shows_stops=True)
        reader.through |= self._moving
        return reader

    @cached_property
    def _moving(self) -> set[Expr]:
        moving = {self.source}
        for node in postorder([self.expr]):
            if not moving.isdisjoint(children(node)):
                moving.add(node)
        return moving

    @cached_property
    def fixed(self) -> list[Expr]:
        """Those that are held though they depend on the source, and so must be named."""
        held, found = self._moving.intersection(self.held) - {self.expr, self.source}, []
        for node in postorder([self.expr], lambda x: () if x in held else children(x)):
            found += [node] * (node in held)
        return found

    def _read(self, reader: FormulaReader) -> Formula:
        named = [reader.introduced(x) for x in (self.source, *self.fixed)]
        return Formula("derivative", (reader.fitted(self.expr), *named))


def _enter(reader: FormulaReader, loop: Loop) -> Formula:
    """Have each carry shown as its entry phi, and each row as an element. Returns the index."""
    index = Formula("name", data=Name("i", loop))
    for array, row in loop.reads:
        whole = reader.name(array) if is_users(array.name) else _label(array, row)
        reader.given[row] = Formula("element", (whole, index))
    for carry in loop.carries:
        start = reader.read(carry.init, 1)
        reader.given[carry.entry] = Formula("entry", (start, _label(carry.entry)))
    reader.through = dependents(loop.body.ops, loop.body.params)
    return index


@dataclass
class Stacked(Side):
    """An `array` that a loop writes, a row in each iteration."""

    loop: Loop
    array: Value

    @property
    def nodes(self) -> Sequence[Value]:
        return [self.array]

    @property
    def measured(self) -> Sequence[Value]:
        return [dict(self.loop.writes)[self.array]]

    def _read(self, reader: FormulaReader) -> Formula:
        index = _enter(reader, self.loop)
        row = reader.fitted(self.measured[0])
        return Formula("stacked", (index, _label(self.array), row), self.loop)


@dataclass
class Recurrence(Side):
    """How a loop steps these `carries` and those that they depend on.

    Its head is "loop", for the step; or "exit", for the phi node that gives the final values.
    """

    loop: Loop
    carries: Sequence[Carry]
    head: str = "loop"
    #: More carries to show.
    also: Sequence[Carry] = ()
    #: How often the step is taken, if not as often as the loop says.
    iterations: Value | None = None

    @property
    def nodes(self) -> Sequence[Value]:
        return [carry.exit for carry in self.carries]

    @property
    def measured(self) -> Sequence[Value]:
        return [carry.next for carry in self.carries]

    @property
    def listed(self) -> list[Carry]:
        loop = self.loop
        wanted = {carry.exit for carry in (*self.carries, *self.also)}
        is_tested = loop.length is None and self.iterations is None
        live = live_carries(loop, wanted, with_test=is_tested)
        others = (carry for carry in compress(loop.carries, live) if carry not in self.carries)
        # A while loop's test comes before the rest, so that it is always shown.
        return sorted([*self.carries, *others], key=lambda x: not is_tested or x != loop.carries[0])

    def _read(self, reader: FormulaReader) -> Formula:
        loop, listed = self.loop, self.listed
        index, shown = _enter(reader, loop), listed[:_MOST_ITEMS]
        nexts = [reader.fitted(carry.next) for carry in shown]
        names = _together([_label(carry.entry) for carry in shown], len(listed))
        starts = _together([reader.given[carry.entry].args[0] for carry in shown], len(listed))
        count = [] if self.iterations is None else [reader.name(self.iterations)]
        return Formula(
            self.head, (index, names, _together(nexts, len(listed)), starts, *count), loop
        )


@dataclass
class Iterated(Side):
    """The loop's step, applied as often as it has iterations."""

    loop: Loop
    carries: Sequence[Carry]

    @property
    def nodes(self) -> Sequence[Value]:
        return [carry.exit for carry in self.carries]

    def _read(self, reader: FormulaReader) -> Formula:
        shown, count = self.loop.carries[:_MOST_ITEMS], self.loop.carried
        names = _together([_label(carry.exit, carry.entry) for carry in shown], count)
        starts = _together([reader.read(carry.init, 1) for carry in shown], count)
        return Formula("is", (names, Formula("iterated", (starts,), self.loop)))


class Pushforward:
    """A region that takes and gives values, and then the tangents of the active ones."""

    def __init__(
        self, build: Callable[[], Region], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self._build, self._inputs, self.inputs, self.outputs = build, len(inputs), inputs, outputs

    @cached_property
    def region(self) -> Region:
        return self._build()

    @property
    def seeds(self) -> dict[Value, Value]:
        """From each active parameter to its tangent."""
        primals, tangents = self.region.params[: self._inputs], self.region.params[self._inputs :]
        return dict(zip((x for x in primals if x.active), tangents, strict=True))

    @property
    def results(self) -> list[tuple[Value, Value, Value]]:
        """For each active output: itself, its value in the region, and its tangent there."""
        pairs = zip(self.outputs, self.region.results, strict=False)
        active = [pair for pair in pairs if pair[0].active]
        tangents = self.region.results[len(self.outputs) :]
        return [(*pair, tangent) for pair, tangent in zip(active, tangents, strict=True)]


@dataclass
class Pushed(Side):
    """The values that a pushforward gives, or else their tangents."""

    push: Pushforward
    is_tangent: bool

    @property
    def nodes(self) -> Sequence[Value]:
        return [each[1 + self.is_tangent] for each in self.push.results]

    def _reader(self) -> FormulaReader:
        return FormulaReader(shows_stops=True)

    def original(self, node: Node) -> Node:
        region, outputs = self.push.region, self.push.outputs
        originals = dict(zip(region.results, outputs, strict=False))
        return (originals | dict(zip(region.params, self.push.inputs, strict=False))).get(
            node, node
        )

    def _read(self, reader: FormulaReader) -> Formula:
        for x, seed in self.push.seeds.items():
            reader.given[seed] = Formula("name", data=Name(x.name, x, True))
        shown, count = self.push.results[:_MOST_ITEMS], len(self.nodes)
        names = [
            Formula("name", data=Name(own.name, value, self.is_tangent)) for own, value, _ in shown
        ]
        right = []
        for name, x in zip(names, self.nodes, strict=False):
            right.append(reader.fitted(x))
            reader.given.setdefault(x, name)
        return Formula("is", (_together(names, count), _together(right, count)))


@dataclass
class Stated(Side):
    """What the table states of a call of the runtime: its result, or else the tangent of that."""

    op: Op
    is_tangent: bool

    @property
    def nodes(self) -> Sequence[Value]:
        return self.op.results[:1]

    def _read(self, reader: FormulaReader) -> Formula:
        entry, value = definition(self.op), self.op.results[0]
        text = entry.tangent if self.is_tangent else entry.meaning
        name = Formula("name", data=Name(value.name or "s", value, self.is_tangent))
        return Formula("is", (name, reader.stated(self.op, text or "", 1)))
