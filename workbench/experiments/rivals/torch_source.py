"""A program as the source of a PyTorch function, with Python's own loops and branches."""

import linecache
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from workbench.compiler.ir.builder import rewritten
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.experiments.rivals.portable import Portable
from workbench.experiments.rivals.torch_spellings import (
    NUMBERS,
    TENSORS,
    as_idiom,
    dtype_of,
    spelled,
)
from workbench.experiments.rivals.ways import Built

#: The backward pass of an `unbind` takes time in the square of its rows.
_MOST_UNBOUND = 512


def _sorted_by_first(axis: int, key: Any, *others: Any) -> list[Any]:
    values, order = key.sort(dim=axis, stable=True)
    return [values, *(x.gather(axis, order) for x in others)]


def _added_at(x: Any, index: int, update: Any) -> Any:
    x = x.clone()
    x[index].add_(update)
    return x


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def tupled(items: Iterable[str]) -> str:
    return f"({''.join(f'{x}, ' for x in items)})"


class Writer:
    """Values are named by numbers, and constants are in `scope`, so no text of a user's is run."""

    def __init__(self, program: Portable) -> None:
        self.program, self.body = program, pruned(rewritten(program.body, as_idiom))
        mark_activity(self.body)
        self.scope: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "math": math}
        self.scope |= {"sorted_by_first": _sorted_by_first, "added_at": _added_at}
        self._names, self.numbers = dict[Value, str](), count()
        self._rows = Counter(x.args[0] for x in self.body.walk() if x.params.get("row") is not None)

    def is_number(self, x: Value) -> bool:
        """Whether it is one of Python's, and not a tensor."""
        return not x.shape and x.dtype.kind in "bi"

    def name(self, x: Value) -> str:
        if x not in self._names:
            self._names[x] = f"v{next(self.numbers)}"
            if x.is_const:
                self.scope[self._names[x]] = self.converted(x, x.const)
        return self._names[x]

    def converted(self, x: Value, data: Any) -> Any:
        dtype_of(x.dtype)
        return data.item() if self.is_number(x) else torch.from_numpy(np.array(data))

    def names(self, values: Iterable[Value]) -> str:
        return tupled(map(self.name, values))

    def tensor(self, x: Value) -> str:
        if not self.is_number(x):
            return self.name(x)
        if x.is_const:
            self.scope[f"{self.name(x)}_tensor"] = torch.from_numpy(np.array(x.const))
            return f"{self.name(x)}_tensor"
        return f"torch.tensor({self.name(x)}, dtype={dtype_of(x.dtype)})"

    def function(self, name: str, region: Region) -> list[str]:
        body = [*self.lines(region), f"return {self.names(region.results)}"]
        return [f"def {name}{self.names(region.params)}:", *indented(body)]

    def lines(self, region: Region) -> Iterator[str]:
        unbound = set[Value]()
        for op in region.ops:
            if isinstance(op, Loop):
                yield from self.loop(op)
            elif isinstance(op, Branch):
                yield from self.branch(op)
            elif self._is_unbound(op):
                # The derivative of each x[k] would otherwise be as large as x.
                x = self.name(op.args[0])
                yield from [f"{x}_rows = {x}.unbind()"] * (op.args[0] not in unbound)
                unbound.add(op.args[0])
                yield f"{self.name(op.result)} = {x}_rows[{op.params['row']}]"
            else:
                yield f"{', '.join(map(self.name, op.results))} = {self._expression(op)}"

    def _is_unbound(self, op: Op) -> bool:
        if op.params.get("row") is None or self.is_number(op.result):
            return False
        return self._rows[op.args[0]] >= max(2, op.args[0].shape[0] / 4)

    def _expression(self, op: Op) -> str:
        names, gives_number = list(map(self.name, op.args)), self.is_number(op.results[0])
        if gives_number and op.kind in NUMBERS and all(map(self.is_number, op.args)):
            return spelled(op, names, NUMBERS)
        is_choice = op.kind == "select" and op.args[1].shape == op.args[2].shape
        if is_choice and self.is_number(op.args[0]):
            return spelled(op, names, NUMBERS)
        if op.kind == "take" and self.is_number(op.args[1]):
            code = "{}[{}]".format(*names)
        elif op.kind == "put" and self.is_number(op.args[1]):
            x, k, update = names[0], names[1], self.tensor(op.args[2])
            is_set = op.params["how"] == "set"
            code = (
                f"{x}.select_scatter({update}, 0, {k})"
                if is_set
                else f"added_at({x}, {k}, {update})"
            )
        else:
            code = spelled(op, list(map(self.tensor, op.args)), TENSORS)
        return f"({code}).item()" if gives_number else code

    def assigned(self, targets: Sequence[Value], values: Sequence[Value]) -> str:
        return f"{self.names(targets)} = {self.names(values)}"

    def branch(self, op: Branch) -> Iterator[str]:
        for k, arm in enumerate(op.regions):
            test = f"{'el' * bool(k)}if {self.name(op.args[0])} <= {k}:"
            yield "else:" if 0 < k == len(op.regions) - 1 else test
            yield from indented([*self.lines(arm), self.assigned(op.results, arm.results)])

    def _rows_of(self, x: Value, row: Value) -> str:
        if x.active and x.shape[0] > _MOST_UNBOUND:
            return f"[row for part in {self.name(x)}.split({_MOST_UNBOUND}) for row in part]"
        return f"{self.name(x)}.{'tolist' if self.is_number(row) else 'unbind'}()"

    def loop(self, op: Loop) -> Iterator[str]:
        state, order = op.body.params[: op.carried], "[::-1]" * op.reverse
        yield self.assigned(state, op.args[: op.carried])
        yield from (f"{self.name(x)} = []" for x, _ in op.writes)
        if op.length is None:
            yield f"while {self.name(state[0])}:"
        elif op.reads:
            rows = (self._rows_of(x, row) + order for x, row in op.reads)
            yield f"for {self.names(row for _, row in op.reads)} in zip{tupled(rows)}:"
        else:
            yield f"for _ in range({op.length}):"
        kept = [f"{self.name(x)}.append({self.name(row)})" for x, row in op.writes]
        last = self.assigned(state, op.body.results[: op.carried])
        yield from indented([*self.lines(op.body), *kept, last])
        yield self.assigned(op.results[: op.carried], state)
        for x, row in op.writes:
            items, dtype = f"{self.name(x)}{order}", dtype_of(x.dtype)
            is_list = self.is_number(row) or not op.length
            whole = f"torch.tensor({items}, dtype={dtype}).reshape({x.shape})"
            yield f"{self.name(x)} = {whole if is_list else f'torch.stack({items})'}"

    def built(self, lines: Sequence[str], words: str, *, is_lazy: bool = False) -> Built:
        """The lines define `program`."""
        source, file = "\n".join(lines) + "\n", "<translated for PyTorch>"
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), self.scope)
        pairs = zip(self.body.params, self.program.inputs, strict=True)
        args = [self.converted(x, data) for x, data in pairs]
        varied = [args[k].requires_grad_() for k in self.program.varied]
        program: Callable[..., Any] = self.scope["program"]

        def call() -> list[Any]:
            results = program(*args)
            if not (varied and results[0].requires_grad):
                return [*results, *map(torch.zeros_like, varied)]
            return [*results, *torch.autograd.grad(results[0], varied, materialize_grads=True)]

        def as_numpy(results: list[Any]) -> list[np.ndarray]:
            return [torch.as_tensor(x).numpy(force=True) for x in results]

        threads = torch.get_num_threads()
        words += f", on {threads} thread{'s' * (threads > 1)}"
        return Built(call, as_numpy, words, is_lazy)
