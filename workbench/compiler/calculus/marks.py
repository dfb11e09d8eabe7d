"""Marking, in the LaTeX of one side of a rewrite, the subterms that the other side has too."""

import re
from collections.abc import Collection, Iterator

_OPEN, _CLOSE = "\x02", "\x03"
_BRACKET = re.compile(f"[{_OPEN}{_CLOSE}]")


def bracketed(latex: str) -> str:
    return f"{_OPEN}{latex}{_CLOSE}"


def plain(latex: str) -> str:
    return _BRACKET.sub("", latex)


def marked(latex: str, other: str) -> str:
    r"""`latex`, with `\kept{...}` around each largest subterm that is also one of `other`."""
    shared = {plain(other[start:end]) for start, end in _subterms(other)}
    pieces, done = [], 0
    for start, end in _outermost(latex, shared):
        pieces += [latex[done:start], rf"\kept{{{latex[start:end]}}}"]
        done = end
    return plain("".join([*pieces, latex[done:]]))


def _subterms(latex: str) -> Iterator[tuple[int, int]]:
    opened = []
    for bracket in _BRACKET.finditer(latex):
        if bracket[0] == _OPEN:
            opened.append(bracket.start())
        else:
            yield opened.pop(), bracket.end()


def _outermost(latex: str, among: Collection[str]) -> Iterator[tuple[int, int]]:
    done = 0
    for start, end in sorted(_subterms(latex)):
        if start >= done and plain(latex[start:end]) in among:
            yield start, end
            done = end
