"""Reading a program into equations: one for each of the user's variables, and recurrences."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr, S, Symbol

from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.names import at_line, is_users
from workbench.compiler.ir.nodes import BOOL, Branch, Carry, Loop, Op, Opaque, Region, Source, Value
from workbench.compiler.ir.ops.kept import library_function
from workbench.diagnostics.derivations.symbols import number
from workbench.diagnostics.formulas import arrays, stopping
from workbench.diagnostics.formulas.arrays import as_number, chosen, places, tabulated
from workbench.diagnostics.formulas.closing import close, close_together
from workbench.diagnostics.formulas.indexing import Elements
from workbench.diagnostics.formulas.steps import Step, Steps
from workbench.diagnostics.formulas.stopping import Exit, assuming
from workbench.diagnostics.formulas.terms import (
    First,
    Index,
    NoFormula,
    Smaller,
    Where,
    at,
    bound,
    element,
    letters,
    size,
)

#: A part with no name of the user's gets one past this size, or past the second if it is repeated.
_LONGEST, _LONGEST_REPEATED = 36, 10


class Reader:
    def __init__(
        self, region: Region, counts: Mapping[Value, int], reserved: Iterable[str]
    ) -> None:
        """`counts` has the arguments that are whole numbers. Those that count stay so."""
        self._counts = counts
        inside = (x for op in region.walk() for x in (*op.results, *_params(op), *op.args))
        floats = (x for x in inside if x.type.is_float or x.is_const)
        self.steps = Steps([*reserved, *(x.name for x in (*region.params, *floats) if x.name)])
        self._uses = Counter(x for op in region.walk() for x in op.args)
        self._elements: dict[Value, Elements] = {}
        #: The values that the step of a loop or a branch stands for, so that they need no name.
        self._unnamed: set[Value] = set(region.results)
        self._around: list[Index] = []
        self.symbols = {x: self._given(x, x.name or "x") for x in region.params}

    def _given(self, x: Value, name: str) -> Symbol:
        if not x.type.is_plain:
            raise NoFormula(f"{name} has the type {x.type}")
        kind = {"real" if x.type.is_float else "integer": True}
        kind |= {"nonnegative": True} if self._counts.get(x, -1) >= 0 else {}
        symbol = self.steps.symbol(name, is_users=True, **kind)
        self._elements[x] = lambda *index: _as_read(element(symbol, index), x)
        return symbol

    def __getitem__(self, x: Value) -> Elements:
        if x not in self._elements:
            if x.type.is_plain and (same := uniform(x)) is not None:
                self._elements[x] = lambda *_: _number(same)
            elif x.type.is_plain and x.size <= arrays.SMALL:
                numbers = map(_number, np.ravel(x.const))
                self._elements[x] = tabulated(dict(zip(places(x.shape), numbers, strict=True)))
            elif x.type.is_plain and x.dtype != BOOL and (found := _progression(x.const)):
                self._elements[x] = found
            else:
                self._given(x, x.name or "data")
        return self._elements[x]

    def read(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if isinstance(op, Loop):
                _LoopReader(self, op).read()
            elif op.results:
                for x, elements in zip(op.results, self._results(op), strict=True):
                    self.keep(x, elements, op.source)

    def _results(self, op: Op) -> list[Elements]:
        if isinstance(op, Branch):
            for arm in op.regions:
                self._unnamed.update(arm.results)
                self.read(arm.ops)
            columns = zip(*(arm.results for arm in op.regions), strict=True)
            return [partial(_case, self[op.args[0]](), [self[x] for x in own]) for own in columns]
        if isinstance(op, Opaque) and op.body and library_function(op) not in ("relu", "logaddexp"):
            code = capture("", op.body, [None] * len(op.args), [False] * len(op.args)).body
            self._elements |= {x: self[own] for x, own in zip(code.params, op.args, strict=True)}
            self._unnamed.update(x for own in code.walk() for x in own.results)
            self.read(code.ops)
            return [self[x] for x in code.results]
        args = [self[x] for x in op.args]
        return [lambda *index: arrays.element_of(op, args, index)] * len(op.results)

    def keep(self, x: Value, elements: Elements, source: Source | None) -> None:
        """Give it a symbol if the user did, or if it would make later formulas long."""
        table = {place: elements(*place) for place in places(x.shape, self.steps.names)}
        is_named = is_users(x.name) and x not in self._unnamed
        longest = 1 if is_named else _LONGEST_REPEATED if self._uses[x] > 1 else _LONGEST
        for place, own in table.items():
            if x.type.is_float and size(own) > longest and own.free_symbols:
                name = _element_name(x.name if is_named else "u", place, is_named and x.size > 1)
                words = f"{x.name} is set" if is_named else "This names a part of what is computed"
                symbol = self.steps.symbol(name, is_users=is_named)
                table[place] = self.steps.define(symbol, own, f"{words}{at_line(source)}.", source)
        self._elements[x] = tabulated(table)


def _number(x: Any) -> Any:
    """A half is most often that of a square root."""
    return S.Half * int(np.sign(x)) if x.dtype.kind == "f" and abs(x) == 0.5 else number(x)


def _progression(data: Any) -> Elements | None:
    """The elements of a constant that `arange` could have made, with any axes of length 1."""
    row = np.squeeze(data)
    if row.ndim != 1 or np.any(np.diff(row) != row[1] - row[0]):
        return None
    return lambda *index: _number(row[0]) + _number(row[1] - row[0]) * sum(index)


def _params(op: Op) -> list[Value]:
    return [x for region in op.regions for x in region.params]


def _as_read(x: Expr, like: Value) -> Any:
    """A flag is kept as 0 or 1."""
    return stopping.flag_in(x) if like.dtype == BOOL else x


def _element_name(name: str | None, place: tuple[Any, ...], is_numbered: bool) -> str:
    numbers = place if is_numbered and all(k.is_number for k in place) else ()
    return "_".join(map(str, [name, *numbers]))


def _case(test: Any, arms: Sequence[Elements], *index: Any) -> Any:
    if not isinstance(test, Expr):
        return chosen(test, arms[1](*index), arms[0](*index))
    found = arms[-1](*index)
    for k in reversed(range(len(arms) - 1)):
        found = chosen(sympy.Eq(test, k), arms[k](*index), found)
    return found


class _Sequence:
    """An element of a loop's variable, or all of its elements at once, at each iteration."""

    def __init__(self, carry: Carry, place: tuple[Any, ...], entry: Expr, start: Step) -> None:
        self.carry, self.place, self.entry, self.start = carry, place, entry, start
        #: Its next value; and the same in the iteration that ends the loop.
        self.next = self.last = entry


class _LoopReader:
    def __init__(self, reader: Reader, loop: Loop) -> None:
        self._reader, self._loop, self._steps = reader, loop, reader.steps
        taken = {x.name for x in reader._around}
        letter = self._steps.letter(x for x in letters("it") if x not in taken)
        self._i = Index(letter, loop.length)
        self._sequences: list[_Sequence] = []
        self._where = at_line(loop.source)

    def read(self) -> None:
        reader, loop, steps, i = self._reader, self._loop, self._steps, self._i
        length = S.Infinity if loop.length is None else S(loop.length)
        if loop.length:
            n = steps.symbol("n", integer=True, positive=True)
            length = self._defined(n, length, f"The loop{self._where} has {n} iterations.")
        row = loop.length - 1 - i if loop.reverse and loop.length else i
        reader._elements |= {x: partial(reader[array], row) for array, x in loop.reads}
        for carry in loop.carries:
            self._enter(carry)
        first = len(steps)
        reader._around.append(i)
        reader._unnamed.update(carry.next for carry in loop.carries)
        reader.read(loop.body.ops)
        reader._around.pop()
        for x in self._sequences:
            x.next = x.last = as_number(reader[x.carry.next](*x.place))
        body = steps[first:]
        end = self._exit(length, body)
        self._recur(body)
        self._leave(end)
        for array, written in loop.writes:
            reader.keep(array, partial(self._row, reader[written]), loop.source)

    def _defined(self, symbol: Symbol, right: Expr, words: str) -> Expr:
        return self._steps.define(symbol, right, words, self._loop.source)

    def _row(self, rows: Elements, k: Any, *index: Any) -> Any:
        return at(
            rows(*index), {self._i: (self._loop.length or 0) - 1 - k if self._loop.reverse else k}
        )

    def _enter(self, carry: Carry) -> None:
        reader, loop, init = self._reader, self._loop, self._reader[carry.init]
        test = loop.carries[0]
        if loop.length is None and carry.next is test.next and carry.init is test.init:
            reader._elements[carry.entry] = lambda: S.true
            return
        if carry.next is carry.entry:
            reader._elements[carry.entry] = init
            return
        if (stride := _stride(carry)) is not None:
            reader._elements[carry.entry] = lambda: init() + stride * self._i
            return
        table, is_named = {}, is_users(carry.entry.name)
        for place in places(carry.entry.shape, self._steps.names):
            name = _element_name(carry.entry.name if is_named else "s", place, carry.entry.size > 1)
            kind = {"real" if carry.entry.type.is_float else "integer": True}
            symbol = self._steps.symbol(name, is_users=is_named, **kind)
            entry = element(symbol, (*reader._around, self._i, *(k for k in place if k.is_Symbol)))
            words = f"{name} has this value before the loop{self._where}."
            start = self._steps.add(
                "start", at(entry, {self._i: 0}), as_number(init(*place)), words, loop.source
            )
            self._sequences.append(_Sequence(carry, place, entry, start))
            table[place] = _as_read(entry, carry.entry)
        reader._elements[carry.entry] = tabulated(table)

    def _exit(self, length: Expr, body: list[Step]) -> Exit:
        """Each sequence is left with the step that it takes for as long as the loop goes on."""
        reader, loop, end = self._reader, self._loop, Exit(length)
        if loop.length is None:
            test = loop.carries[0]
            end = stopping.while_exit(reader[test.init](), reader[test.next](), self._i)
        for flag in [x for x in self._sequences if self._freezes(x)][:1]:
            start = {flag.entry: flag.start.right}
            stops = stopping.flag_in(stopping.with_values(flag.next, start))
            stops = stops if flag.start.right == 0 else ~stops
            end = end._replace(test=stopping.with_values(end.test, start) | stops)
            for step in body:
                step.right = stopping.with_values(step.right, start)
            for x in self._sequences:
                x.next = stopping.with_values(x.next, start)
        for x in self._sequences if end.test is not S.false else ():
            x.last = assuming(x.next, end.test, holds=True)
            x.next = assuming(x.next, end.test, holds=False)
        return end

    def _freezes(self, flag: _Sequence) -> bool:
        """Whether it is a flag after whose first change no iteration changes anything."""
        is_flag = flag.carry.entry.dtype == BOOL and not flag.place and flag.start.right.is_number
        if not is_flag or self._loop.writes:
            return False
        after = {flag.entry: 1 - flag.start.right}
        return all(stopping.with_values(x.next - x.entry, after) == 0 for x in self._sequences)

    def _recur(self, body: list[Step]) -> None:
        steps, i, added = self._steps, self._i, []
        for x in self._sequences:
            op = x.carry.next.op
            source = op.source if op in self._loop.body.ops else self._loop.source
            words = f"Iteration {i}, counted from 0, changes {x.start.symbol}{at_line(source)}."
            step = steps.add("next", at(x.entry, {i: i + 1}), x.next, words, source)
            added.append((x.start, step))
        inside = {x.symbol for x in body} | {x.symbol for _, x in added}
        behind, known = {step: steps.behind([step.symbol]) for _, step in added}, len(steps)
        groups = dict.fromkeys(
            tuple(x for x in added if behind[x[1]] == own)
            for own in sorted(behind.values(), key=len)
        )
        for group in groups:
            if len(group) == 1:
                close(steps, *group[0], i, inside)
            else:
                close_together(steps, list(group), i, inside)
            inside.update(x.symbol for x in steps[known:])
        for step in steps[known:]:
            step.source = self._loop.source

    def _leave(self, end: Exit) -> None:
        reader, i, done = self._reader, self._i, end.count
        if end.test is not S.false:
            m, k = self._steps.symbol("m", integer=True, nonnegative=True), Index(i.name, i.extent)
            words = (
                f"The loop{self._where} stops in iteration {m}. A small change in the arguments "
                "leaves that as it is."
            )
            done = self._defined(m, bound(First, at(end.test, {i: k}), k, 0, end.count), words)
        for carry in self._loop.carries:
            own, init = [x for x in self._sequences if x.carry == carry], reader[carry.init]
            table = {
                x.place: _as_read(self._final(x.entry, x.next, x.last, done, end), carry.entry)
                for x in own
            }
            if not own and (stride := _stride(carry)) is not None:
                entry = reader[carry.entry]()
                table = {(): self._final(entry, entry + stride, entry + stride, done, end)}
            table = {k: chosen(end.starts, x, init(*k)) for k, x in table.items()}
            reader._elements[carry.exit] = (
                init if carry.next is carry.entry else tabulated(table or {(): S.false})
            )

    def _final(self, entry: Expr, following: Expr, last: Expr, done: Expr, end: Exit) -> Expr:
        if end.test is S.false or last == entry:
            return at(entry, {self._i: done})
        is_open = end.count is S.Infinity
        if last == following:
            return at(entry, {self._i: done + 1 if is_open else Smaller(done + 1, end.count)})
        stopped, whole = (at(x, {self._i: done}) for x in (last, entry))
        return stopped if is_open else Where(done < end.count, stopped, whole)


def _stride(carry: Carry) -> Expr | None:
    """What each iteration adds, if it is a whole number that only counts them."""
    op, entry = carry.next.made_by("add"), carry.entry
    others = [x for x in op.args if x is not entry] if op and not entry.shape else []
    stride = uniform(others[0]) if len(others) == 1 and entry.dtype.kind in "iu" else None
    return None if stride is None else S(int(stride))
