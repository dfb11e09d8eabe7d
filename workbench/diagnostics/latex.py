"""A table in LaTeX that needs no package, and fits the page of an `article`."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

#: In points, at `\footnotesize`: the text's width, the gap between columns, and a wrapped column.
_PAGE, _GAP, _WIDEST = 340, 6, 105
_LINES_PER_PAGE = 46

_GREEK = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma
    tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"""
_SYMBOLS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True)) | dict(
    zip("ς×→∇∂±≤≥", "varsigma times to nabla partial pm le ge".split(), strict=True)
)
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u030a\u030c\u0327", "`'^~=.\"rvc", strict=True)
)
_SPELLINGS = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    # After the end of a row, either would be read as part of that command.
    **{c: f"{{{c}}}" for c in "[]*"},
    **{c: rf"\ensuremath{{\{name}}}" for c, name in _SYMBOLS.items()},
    **dict(zip("οΑΒΕΖΗΙΚΜΝΟΡΤΧ", "oABEZHIKMNOPTX", strict=True)),
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "µ": r"\textmu{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "ß": r"\ss{}",
}


def _spelled(c: str) -> str:
    if c in _SPELLINGS or c.isascii():
        return _SPELLINGS.get(c, c)
    base, *marks = list(unicodedata.normalize("NFKD", c))
    if len(marks) == 1 and marks[0] in _ACCENTS and base != c:
        return f"\\{_ACCENTS[marks[0]]}{{{_spelled(base)}}}"
    if base != c and all(x.isascii() or x in _SPELLINGS for x in (base, *marks)):
        return "".join(map(_spelled, (base, *marks)))
    # pdfLaTeX would stop at it, and the engines that read Unicode do not.
    return rf"\ifdefined\Umathchar {c}\else U+{ord(c):04X}\fi{{}}"


def escaped(text: str) -> str:
    return "".join(map(_spelled, text))


def _breakable(text: str) -> str:
    """A line may end inside a word that is longer than a narrow column."""
    words = (
        re.findall(".{1,8}", word) if _width(word) > _WIDEST / 2 else [word]
        for word in text.split()
    )
    return " ".join(r"\allowbreak{}".join(map(escaped, parts)) for parts in words)


def _width(text: str) -> float:
    """No less than it takes, in points."""

    def width(c: str) -> float:
        if not c.isascii():
            return 34 if "U+" in _spelled(c) else 7
        return (
            3.4
            if c in "fijlrt .,:;()[]'-"
            else 8.8
            if c in "MWmw%&#@"
            else 4.8
            if c.islower() or c.isdigit()
            else 6.9
        )

    return sum(map(width, text))


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], names: int, notes: Sequence[str]
) -> str:
    """One that is too wide or too long is cut into several, each with the first `names` columns."""
    columns = list(zip(header, *rows, strict=True))
    widths = [
        min(max(map(_width, ["", *head.split(), *cells])), _WIDEST) for head, *cells in columns
    ]
    # A table of words alone gives its last column the rest of the line.
    if names >= len(header) and (rest := _PAGE - sum(widths[:-1]) - _GAP * len(widths)) > _WIDEST:
        widths[-1] = min(rest, max(map(_width, columns[-1])))

    def cell(text: str, k: int) -> str:
        if _width(text) <= widths[k]:
            return escaped(text)
        side = "raggedright" if k < names else "raggedleft"
        return rf"\parbox[t]{{{widths[k]:.0f}pt}}{{\{side}\strut {_breakable(text)}\strut}}"

    def tabular(chosen: list[int], page: list[Sequence[str]]) -> str:
        head, *body = (
            " & ".join(cell(row[k], k) for k in chosen) + r" \\" for row in (header, *page)
        )
        sides = "".join("l" if k < names else "r" for k in chosen)
        start = r"{\noindent\footnotesize\setlength{\tabcolsep}{3pt}%"
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", head, r"\hline", *body, r"\hline"]
        return "\n".join([start, *lines, r"\end{tabular}\par\medskip}"])

    parts = [
        tabular(x, page) for x in _column_groups(widths, names) for page in _pages(rows, widths)
    ]
    small = (rf"{{\noindent\footnotesize\raggedright {_breakable(x)}\par}}" for x in notes)
    return "\n\n".join([*parts, *small])


def _column_groups(widths: Sequence[float], names: int) -> Iterator[list[int]]:
    def fits(chosen: Sequence[int], room: float = _PAGE) -> bool:
        return sum(widths[k] + _GAP for k in chosen) <= room

    repeated = max(
        k for k in range(min(names, len(widths)) + 1) if fits(range(k), _PAGE - _WIDEST - _GAP)
    )
    chosen = list(range(repeated))
    for k in range(repeated, len(widths)):
        if not fits([*chosen, k]):
            yield chosen
            chosen = list(range(repeated))
        chosen = [*chosen, k]
    yield chosen


def _pages(rows: Sequence[Sequence[str]], widths: Sequence[float]) -> Iterator[list[Sequence[str]]]:
    page, used = list[Sequence[str]](), 0.0
    for row in rows:
        lines = max(-(-_width(x) // max(w, 1)) for x, w in zip(row, widths, strict=True))
        if page and used + lines > _LINES_PER_PAGE:
            yield page
            page, used = [], 0
        page, used = [*page, row], used + lines
    yield page
