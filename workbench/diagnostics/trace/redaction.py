"""A trace without the user's data.

Data reach a trace as constants, which folding, summaries and JAX's rules all turn into others. So
no constant is followed from its origin: a number is hidden unless it is known to be something else.
This works on the trace's text alone, and so serves for the traces of earlier releases too.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from workbench.diagnostics.trace.document import Trace
from workbench.diagnostics.trace.literals import HIDDEN, own_source

NOTE = f"numbers that may be data are shown as {HIDDEN}; include_data=True keeps them"

#: Differentiation brings these into any program.
_UNIVERSAL = 0.0, 0.5, 1.0, 2.0
#: A whole number up to this, which is no operand, is taken for an axis, a position or a power.
_LARGEST_SMALL = 16

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_NUMBER = rf"(?:(?<![\w)\]}}])-)?(?<![\w.]){_DIGITS}(?: \\times 10\^\{{-?\d+\}})?(?!\w)"
_SITE = r"\b[A-Za-z_]+-[0-9a-f]{6,8}\b"
_TYPE = r"(?:\b[a-z]+\d[a-z\d]*|\bbool|\bpred|>)\[([\d,]+)\]"
_ELEMENTS = r"(?:[-+\d.e,\s\[\]]|inf|nan|np\.|[Tt]rue|[Ff]alse)*"
_LATEX_ELEMENTS = r"(?:[-+\d.,\s]|nan|\\infty|\\times 10\^\{-?\d+\}|\\texttt\{(?:true|false)\})*"


def _nested(opening: str, inside: str, closing: str) -> str:
    return rf"(?:{opening})+{inside}(?:(?:{closing})+,\s*(?:{opening})+{inside})*(?:{closing})+"


def _language(kept: str, array: str) -> re.Pattern[str]:
    return re.compile(rf"(?P<kept>{kept})|(?P<array>{array})|{_NUMBER}")


# A bracket that follows an operand holds an index, and any other an array.
_ARRAY = rf"(?<![\w)\]])(?<!step\^)\[{_ELEMENTS}\]"
_LISTING = _language(rf"{_SITE}|{_TYPE}", _ARRAY)
_PYTHON = _language(
    r"\b(?:active|varying)=\([\d, ]*\)|\b(?:length|levels|unroll|block)=\d+|, of type \S+", _ARRAY
)
_LATEX = _language(r"_\{[\w ]*\}", "(?<!})" + _nested(r"\\left\[", _LATEX_ELEMENTS, r"\\right\]"))
# A long constant has lost its end. The configuration of a call may hold compiled code.
_XLA = _language(
    rf"[%@#][\w.-]+(?::\d+)?|tensor<[^>]*>|{_TYPE}|parameter\(\d+\)|index=\d+",
    r"(?<=dense<)[^>\n]+|(?<=\bconstant\()(?:[^()\n]|\([^()\n]*\)?)+|(?<=\")[^\"\s]{100,}"
    r"|(?<=\bpadding=)[-\dx_]+",
)
_MACHINE = re.compile(
    r"(?P<kept>[<\[]\d+ x |align \d+|\bv\d+\.\d+[a-z]|[%@.A-Za-z_][\w.]*)|-?\d[\w.]*(?:[-+]\d+)?"
)
_LATEX_MARKS = r"\left[", r"{\ldots}", r"\right]"
_WORDS = re.compile(r"(?<![\w.])\d+\.\d+(?:e[+-]?\d+)?")
# An error's text has any layout, so an array there may be on several lines, or lack its end.
_ERROR = _language(r"\bline \d+", rf"(?<![\w)\]])\[(?=\s*[-\d.\[TF]){_ELEMENTS}(?<!\s)")
_NOT_FINITE = re.compile("0x[7F]F[8CF][08]0*")


def has_data(trace: Trace) -> bool:
    """Those of earlier releases do not say, and have."""
    return bool(trace.get("has_data", True))


class Known:
    """The numbers that are no data: those `typed` in the program's source, and its `sizes`."""

    def __init__(self, typed: Iterable[float] = (), sizes: Iterable[int] = ()) -> None:
        self.typed, self.sizes = list(typed), set(sizes)
        #: The constants that were hidden as operands, which a formula may print as whole numbers.
        self.operands: set[float] = set()

    @cached_property
    def _keys(self) -> set[float]:
        """Each as it is typed, in float32, and with the six digits of a formula."""
        numbers = {*_UNIVERSAL, *self.typed, *self.sizes}
        with np.errstate(over="ignore"):
            forms = [(x, float(np.float32(x)), float(f"{x:.6g}")) for x in numbers]
        return {_key(x) for own in forms for x in own}

    def has(self, number: float) -> bool:
        return _key(number) in self._keys

    def is_small(self, number: float) -> bool:
        return abs(number) <= _LARGEST_SMALL and abs(number) not in self.operands

    @cached_property
    def _typed_in_order(self) -> str:
        return _in_order(self.typed)

    def has_array(self, numbers: list[float]) -> bool:
        """Labels and counts are made of known numbers, so an array must be typed as a whole."""
        if len(numbers) == 1:
            return self.has(numbers[0])
        return bool(numbers) and _in_order(numbers) in self._typed_in_order


def _key(number: float) -> float:
    return abs(number) if number % 1 == 0 else float(f"{abs(number):.7g}")


def _in_order(numbers: list[float]) -> str:
    return f" {' '.join(f'{abs(x):.6g}' for x in numbers)} "


def _numbers_in(text: str) -> list[float]:
    text = re.sub(r" \\times 10\^\{(-?\d+)\}", r"e\1", text)
    return list(map(float, re.findall(rf"(?<![\w.]){_DIGITS}", text)))


def _hidden(language: re.Pattern[str], known: Known, text: str, *, is_strict: bool = False) -> str:
    """If it `is_strict`, every number in the text is a constant, and none an axis or the like."""

    def shown(found: re.Match[str]) -> str:
        if found["kept"]:
            return found[0]
        numbers = _numbers_in(found[0])
        if not found["array"]:
            is_whole = found[0].lstrip("-").isdecimal() and not is_strict
            is_known = known.has(numbers[0]) or (is_whole and known.is_small(numbers[0]))
        elif language is _XLA:
            is_scalar = re.fullmatch(rf"-?(?:{_DIGITS}|inf|nan)|true|false", found[0])
            is_known = bool(is_scalar and all(map(known.has, numbers)))
            if re.fullmatch(r"[-\dx]+_[-\dx_]+", found[0]):
                numbers = _numbers_in(re.sub("[x_]", " ", found[0]))
                is_known = all(known.has(x) or known.is_small(x) for x in numbers)
            is_known |= bool(_NOT_FINITE.fullmatch(found[0]))
        else:
            has_words = re.search("[Tt]rue|[Ff]alse|inf|nan", found[0])
            is_known = not has_words and (not numbers or known.has_array(numbers))
        if is_known:
            return found[0]
        if is_strict and not found["array"]:
            known.operands.add(abs(numbers[0]))
        # An array may be at one end of a list, whose bracket it has then taken.
        extra = 0 if language is _ERROR else found[0].count("[") - found[0].count("]")
        start, mark, end = _LATEX_MARKS if language is _LATEX else ("[", HIDDEN, "]")
        return start * extra + mark + end * -extra

    return language.sub(shown, text)


def error_without_data(text: str, sizes: Iterable[int] = ()) -> str:
    """An error's text may quote any value. It keeps only line numbers, and these sizes."""
    return _hidden(_ERROR, Known(sizes=sizes), text, is_strict=True)


def _listed(trace: Trace) -> Iterator[dict[str, Any]]:
    yield from (line for stage in trace["stages"] for line in stage["lines"] or ())
    yield from trace["segmented"]


def _extents(text: str) -> set[int]:
    return {int(n) for shape in re.findall(_TYPE, text) for n in shape.split(",") if n}


def _sizes(trace: Trace) -> set[int]:
    """The lengths of its arrays' axes, and its trip counts."""
    lines = {line["text"]: line["kind"] for line in _listed(trace)}
    loops = " ".join(re.sub(_SITE, "", text) for text, kind in lines.items() if kind == "loop")
    return _extents(" ".join(lines)) | set(map(int, _numbers_in(loops)))


def _line(known: Known, text: str) -> str:
    """An operation's operands come before its parameters."""
    start = found.start() if (found := re.search(r" \w+=", text)) else len(text)
    operands = _hidden(_LISTING, known, text[:start], is_strict=True)
    return operands + _hidden(_LISTING, known, text[start:])


def known_in(trace: Trace) -> Known:
    known = Known(own_source(trace)[1], _sizes(trace))
    # Hiding the operands is what notes them.
    for text in {line["text"] for line in _listed(trace)}:
        _line(known, text)
    return known


def _is_all_source(trace: Trace, known: Known) -> bool:
    """Whether the function has no constant that may be data. Then nothing made from it has."""
    texts = [line["text"] for stage in trace["stages"][:1] for line in stage["lines"]]
    return bool(texts) and all(
        _line(known, x) == x and "const<" not in x and "opaque " not in x for x in texts
    )


def without_data(trace: Trace) -> Trace:
    """A copy with a mark in place of each number that may be data. It has no `call`."""
    bare = {key: x for key, x in trace.items() if key != "call"}
    if not has_data(trace):
        return bare
    known = known_in(trace)
    changes: Trace = {} if _is_all_source(trace, known) else _program(trace, known)
    if failure := trace["failure"]:
        changes["failure"] = error_without_data(failure, known.sizes)
    is_changed = any(x != trace[key] for key, x in changes.items())
    if xla := trace["xla"]:
        wider = Known(known.typed, known.sizes | _extents(xla["hlo"]))
        wider.operands = known.operands
        changes["xla"] = xla | {x: _hidden(_XLA, wider, xla[x]) for x in ("stablehlo", "hlo")}
    notes = [*trace["notes"], *[NOTE] * is_changed]
    return bare | changes | {"sources": own_source(trace)[0], "notes": notes, "has_data": False}


def _kernel(kernel: dict[str, Any]) -> dict[str, Any]:
    """Data may have become any operand or offset, so no number is kept but in a name or a type."""
    codes = {key: kernel[key] for key in ("llvm", "assembly")}
    hidden = partial(_MACHINE.sub, lambda found: found["kept"] or HIDDEN)
    return kernel | {key: x | {"text": hidden(x["text"])} for key, x in codes.items()}


def _program(trace: Trace, known: Known) -> Trace:
    """The parts that print the program's constants. Each stage has much the same lines."""
    line = cache(partial(_line, known))
    formula, latex, python = (
        cache(partial(_hidden, x, known)) for x in (_LISTING, _LATEX, _PYTHON)
    )

    def listing(lines: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        return lines and [x | {"text": line(x["text"])} for x in lines]

    def side(given: dict[str, Any]) -> dict[str, Any]:
        if given["latex"] is None:
            return given | {"text": _WORDS.sub(HIDDEN, given["text"])}
        parts: dict[str, Callable[[Any], Any]] = {
            "text": formula,
            "latex": latex,
            "marked": latex,
            "rows": lambda rows: list(map(latex, rows)),
            "where": lambda names: list(map(side, names)),
        }
        return given | {key: hide(given[key]) for key, hide in parts.items() if given.get(key)}

    def derivation(given: dict[str, Any]) -> dict[str, Any]:
        gradients = [x | {"steps": list(map(side, x["steps"]))} for x in given["gradients"]]
        return given | {"steps": list(map(side, given["steps"])), "gradients": gradients}

    return {
        "stages": [x | {"lines": listing(x["lines"])} for x in trace["stages"]],
        **({"derivation": derivation(own)} if (own := trace.get("derivation")) else {}),
        **({"kernels": list(map(_kernel, own))} if (own := trace.get("kernels")) else {}),
        "segmented": listing(trace["segmented"]),
        "rewrites": [x | {k: side(x[k]) for k in ("before", "after")} for x in trace["rewrites"]],
        **{key: trace[key] and python(trace[key]) for key in ("code", "scheduled_code")},
    }
