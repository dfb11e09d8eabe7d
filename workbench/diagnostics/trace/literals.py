"""Which literals in a trace's source are typed in the program, and which in the code around it.

A trace has the whole statement that holds a function. That may be a `main` that also types the
data, or a call that has them beside a lambda.
"""

import ast
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from workbench.compiler.frontend import syntax

HIDDEN = "…"
_NUMBER = re.compile(r"(?<![\w.])(?:0[xob]\w+|(?:\d[\d_]*\.?|\.\d)[\d_]*(?:e[+-]?\d+)?j?)", re.I)

#: A position among a block's lines, and a column.
_Point = tuple[int, int]
_Span = tuple[_Point, _Point]
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def own_source(trace: dict[str, Any]) -> tuple[list[dict[str, Any]], list[float]]:
    """The `sources`, with literals only in the functions that made operations; and its numbers."""
    used = {line.get("source") for stage in trace["stages"][:1] for line in stage["lines"] or ()}
    sources, typed = [], list[float]()
    entries = enumerate(trace["sources"])
    for _, run in groupby(entries, lambda x: (x[1]["file"], x[1]["line"] - x[0])):
        positions, block = zip(*run, strict=True)
        rows = {row for row, position in enumerate(positions) if position in used}
        own, strings = _spans([x["text"] for x in block], rows, trace["name"])
        for row, source in enumerate(block):
            text = source["text"]
            hidden = {k for span in strings for k in _columns(span, row, text)}
            kept = {k for span in own for k in _columns(span, row, text)}
            for found in _NUMBER.finditer(text):
                hidden.update(range(*found.span()))
                typed += _value_of(found[0]) if found.start() in kept else ()
            runs = groupby(range(len(text)), (hidden - kept).__contains__)
            pieces = (HIDDEN if is_hidden else "".join(text[k] for k in x) for is_hidden, x in runs)
            sources.append(source | {"text": "".join(pieces)})
    return sources, typed


def _columns(span: _Span, row: int, text: str) -> range:
    (first, start), (last, end) = span
    if not first <= row <= last:
        return range(0)
    return range(start if row == first else 0, end if row == last else len(text))


def _value_of(literal: str) -> Iterator[float]:
    try:
        yield float(abs(ast.literal_eval(literal)))
    except (SyntaxError, ValueError, OverflowError):
        return


def _spans(lines: list[str], used: set[int], name: str) -> tuple[list[_Span], list[_Span]]:
    """The function `name` and the innermost functions around the `used` lines; and the strings."""
    # A method is indented, so it needs a statement around it.
    heading = "if True:" if lines[0][:1].isspace() else ""
    try:
        tree = syntax.parse("\n".join([heading, *lines]))
    except (SyntaxError, ValueError):
        # Of a long function, the trace has only the lines that are used.
        whole = [((row, 0), (row, len(text))) for row, text in enumerate(lines)]
        return [whole[row] for row in used], whole

    def point(number: int, offset: int) -> _Point:
        """Python counts a column in bytes."""
        return number - 2, len(lines[number - 2].encode()[:offset].decode())

    def span(node: Any) -> _Span:
        return point(node.lineno, node.col_offset), point(node.end_lineno, node.end_col_offset)

    def with_comment(node: Any) -> _Span:
        start, (row, end) = span(node)
        return start, (row, end if isinstance(node, ast.Lambda) else len(lines[row]))

    def rows(node: Any) -> set[int]:
        return used.intersection(range(node.lineno - 2, node.end_lineno - 1))

    def functions_in(node: ast.AST) -> list[_Function]:
        return [x for x in ast.walk(node) if isinstance(x, _Function) and x is not node]

    own = [
        with_comment(x)
        for x in functions_in(tree)
        if rows(x).difference(*map(rows, functions_in(x)))
        or (rows(x) and getattr(x, "name", None) == name)
    ]
    constants = (x for x in ast.walk(tree) if isinstance(x, ast.Constant))
    return own, [span(x) for x in constants if isinstance(x.value, str | bytes)]
