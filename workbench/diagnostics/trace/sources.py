"""The user's source code, as a trace keeps it: each function that an operation came from."""

import ast
import linecache
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from workbench.compiler.frontend import syntax
from workbench.compiler.ir.names import cell_of
from workbench.compiler.ir.nodes import Source

#: Of a longer function, only the lines that made operations are kept.
_LONGEST = 300
_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input")


def short_name(file: str) -> str:
    """A folder's name would tell whoever is sent a trace nothing that they need."""
    return cell_of(file) or ("notebook cell" if _CELL.search(file) else os.path.basename(file))


def place_in(trace: Mapping[str, Any], position: int) -> str:
    """A line by its number, with its cell; or with its file, if the trace has several."""
    source, files = trace["sources"][position], {x["file"] for x in trace["sources"]}
    is_named = len(files) > 1 or source["file"].startswith("cell [")
    return f"line {source['line']}" + f" of {source['file']}" * is_named


class Sources:
    """The lines in order. The rest of a trace names one by its position here."""

    def __init__(self, used: Iterable[Source | None]) -> None:
        by_file: dict[str, set[int]] = {}
        for source in filter(None, used):
            by_file.setdefault(source.file, set()).add(source.line)
        self.lines: list[dict[str, Any]] = []
        self._positions: dict[Source, int] = {}
        names = Counter[str]()
        for file, numbers in by_file.items():
            name = short_name(file)
            names[name] += 1
            name += f" ({names[name]})" * (names[name] > 1)
            for number in sorted(numbers.union(*_functions_around(file, numbers))):
                self._positions[Source(file, number)] = len(self.lines)
                text = linecache.getline(file, number).rstrip()
                self.lines.append({"file": name, "line": number, "text": text})

    def position(self, source: Source | None) -> int | None:
        return self._positions.get(source) if source else None


def _functions_around(file: str, numbers: set[int]) -> Iterator[range]:
    spans = _statements("".join(linecache.getlines(file)))
    return (span for span in spans if len(span) <= _LONGEST and not numbers.isdisjoint(span))


@lru_cache(64)
def _statements(text: str) -> list[range]:
    """The lines of each statement of a module, or of a class in it."""
    try:
        outers = syntax.parse(text).body
    except (SyntaxError, ValueError):
        return []
    nodes = (
        x for outer in outers for x in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
    )
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in nodes]
