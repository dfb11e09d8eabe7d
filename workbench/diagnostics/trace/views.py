"""A trace as sections of plain blocks, which are then written as text or as HTML."""

import html
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.diagnostics.trace.document import Trace, ir_text
from workbench.diagnostics.trace.sources import place_in

#: A view lists this many rewrites of one rule, and says how many more the trace holds.
_REWRITES_PER_RULE = 12


class Listing(NamedTuple):
    text: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Item(NamedTuple):
    heading: str
    points: Sequence[str]


class Step(NamedTuple):
    heading: str
    before: dict[str, Any]
    after: dict[str, Any]


class Equation(NamedTuple):
    words: str
    text: str
    latex: str


Block = str | Listing | Table | Item | Step | Equation
#: From LaTeX to HTML.
Typeset = Callable[[str], str]


class Section(NamedTuple):
    title: str
    blocks: list[Block]
    is_open: bool = True


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(trace: Trace) -> str:
    if trace["failure"]:
        return f"{trace['name']} is left to JAX: {trace['failure']}"
    loops = trace.get("own_loops") or trace["loops"]
    closed = f"{sum(loop['closed'] for loop in loops)} of {counted(len(loops), 'loop')} closed"
    parts = [closed] * bool(loops) + [
        counted(len(trace[f"{x}s"]), x) for x in ("rewrite", "segment")
    ]
    return f"{trace['name']}: {', '.join(parts)}"


def sections(trace: Trace) -> list[Section]:
    stages = trace["stages"]
    found = [
        Section("Notes", list(trace["notes"])),
        Section(
            "IR",
            ["A star marks an active value.", Listing(ir_text(trace, stages[0]["lines"]))]
            if stages
            else [],
            False,
        ),
        Section("Derivation", list(_derivation(trace.get("derivation")))),
        Section("Loops", [_loop(trace, loop) for loop in trace["loops"]]),
        Section("Rewrites", list(_rewrites(trace))),
        Section("Segments", [_segment(trace, segment) for segment in trace["segments"]]),
        Section("Swell", _swell(trace["segments"])),
        Section("Decisions", _decisions(trace), False),
        Section("Generated code", [Listing(trace["code"])] if trace["code"] else [], False),
    ]
    return [section for section in found if section.blocks]


def _place(trace: Trace, position: int | None) -> str:
    return "" if position is None else f", {place_in(trace, position)}"


def _derivation(derivation: dict[str, Any] | None) -> Iterator[Block]:
    if derivation and derivation["why_none"]:
        yield f"There is none, since {derivation['why_none']}."
    elif derivation:
        changes = (step for own in derivation["gradients"] for step in own["steps"])
        yield from (
            Equation(x["words"], x["text"], x["latex"]) for x in (*derivation["steps"], *changes)
        )
        yield from derivation["runs"]


_DECLINED = {"kernel": "no kernel"}


def _loop(trace: Trace, loop: dict[str, Any]) -> Item:
    own = [x for x in trace.get("own_loops", ()) if x["sites"][:1] == [loop["site"]]]
    if len(own) == 1:
        loop = loop | {key: own[0][key] for key in ("source", "trips")}
    iterations = (
        "a trip count known at run time"
        if loop["trips"] is None
        else counted(loop["trips"], "iteration")
    )
    verdict, points = "closed" if loop["closed"] else "not closed", []
    if loop["source"] is not None:
        source = trace["sources"][loop["source"]]
        points.append(f"{source['file']}, line {source['line']}: {source['text'].strip()}")
    points += [f"{name} is {role}" for name, role in loop["state"].items()]
    points += loop["steps"]
    points += [
        f"{_DECLINED.get(name) or 'declined to ' + name.replace('_', ' ')}: {why}"
        for name, why in loop["declined"].items()
    ]
    points += [f"to try: {advice}" for x in own for advice in x["advice"]]
    return Item(f"{loop['site']}, {iterations}: {verdict}", points)


def _rewrites(trace: Trace) -> Iterator[Block]:
    seen = dict.fromkeys(trace["rules"], 0)
    for number, rewrite in enumerate(trace["rewrites"], 1):
        name = rewrite["rule"]
        seen[name] += 1
        if seen[name] <= _REWRITES_PER_RULE:
            title, site = trace["rules"][name]["title"], rewrite["site"]
            within = f" in {site}" if site else ""
            heading = f"{number}. {name} ({title}){within}{_place(trace, rewrite['source'])}"
            yield Step(heading, rewrite["before"], rewrite["after"])
    for name, count in seen.items():
        if count > _REWRITES_PER_RULE:
            yield f"{count - _REWRITES_PER_RULE} more uses of {name} are in the trace."
    if seen:
        yield Table(
            ("rule", "uses", "statement"),
            [(name, seen[name], rule["statement"]) for name, rule in trace["rules"].items()],
        )


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _segment(trace: Trace, segment: dict[str, Any]) -> Item:
    within = f", in {segment['within']}" if segment["within"] else ""
    numbers = [str(trace["sources"][k]["line"]) for k in segment["sources"]]
    lines = f", lines {_names(numbers)}" if numbers else ""
    points = [
        f"from {_names(segment['inputs'])} to {_names(segment['outputs'])}",
        f"it ends because {segment['boundary']}",
    ]
    points += [f"left to JAX: {segment['declined']}"] if segment["declined"] else []
    return Item(f"{segment['label']} ({segment['site']}{within}{lines})", points)


def _swell(segments: Sequence[dict[str, Any]]) -> list[Block]:
    def sizes(swell: dict[str, Any], part: str) -> Iterator[str]:
        for measure in ("tree", "dag", "operations"):
            yield f"{swell[f'{part}_before'][measure]:,} → {swell[f'{part}_after'][measure]:,}"

    rows = [
        (each["label"], part, *sizes(each["swell"], part))
        for each in segments
        for part in ("primal", "derivative")
    ]
    legend = (
        "Sizes before → after simplifying. After it, the derivative's operations are those "
        "not shared with the primal."
    )
    return (
        [legend, Table(("segment", "part", "tree size", "DAG size", "operations"), rows)]
        if rows
        else []
    )


def _decisions(trace: Trace) -> list[Block]:
    def quoted(position: int | None) -> str:
        source = None if position is None else trace["sources"][position]
        return f"{source['line']}: {textwrap.shorten(source['text'], 48)}" if source else ""

    rows = [
        (quoted(x["source"]), f"{x['name']}@{x['site']}", x["choice"], x["default"])
        for x in trace["decisions"]
    ]
    return [Table(("line", "decision", "choice", "default"), rows)] if rows else []


def as_text(trace: Trace) -> str:
    parts = [summary(trace)]
    for title, blocks, _ in sections(trace):
        parts.append("\n".join([title, "=" * len(title), *map(_text, blocks)]))
    return "\n\n".join(parts)


def _text(block: Block) -> str:
    match block:
        case Listing(text):
            return text.rstrip()
        case Item(heading, points):
            return "\n".join([heading, *(f"  - {point}" for point in points)])
        case Equation(words, text, _):
            return f"{textwrap.fill(words, 100)}\n       {text}"
        case Step(heading, before, after):
            where = [*before.get("where", ()), *after.get("where", ())]
            names = (f"       where {x['text']} {x['words'] or ''}".rstrip() for x in where)
            return "\n".join(
                [heading, f"       {before['text']}", f"    => {after['text']}", *names]
            )
        case Table(header, rows):
            cells = [list(map(str, row)) for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            return "\n" + "\n".join(
                "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells
            )
    return textwrap.fill(str(block), 100)


_SIDE = "margin: .3em 0 .3em 1.2em; padding: 2px 0; overflow: auto hidden"
_STYLE = """<style>
.phi-explanation summary { cursor: pointer; font-weight: 600; margin: .6em 0 .3em; }
.phi-explanation details > :not(summary) { margin-left: 1.2em; }
.phi-explanation pre { overflow-x: auto; white-space: pre; margin-right: 0; line-height: 1.35; }
.phi-explanation table { margin-right: auto; table-layout: auto; }
.phi-explanation ul { margin-bottom: .4em; }
</style>"""


def as_html(trace: Trace, first: Sequence[Section] = ()) -> str:
    """For a notebook, whose own MathJax typesets the formulas.

    It has only the few tags that JupyterLab's sanitised export does not show as text.
    """

    def typeset(latex: str) -> str:
        return rf"\({html.escape(latex)}\)"

    def shown(section: Section) -> str:
        blocks = "".join(_html(block, typeset) for block in section.blocks)
        box = "overflow: auto; margin-left: 1.2em" + "; max-height: 9em" * (not section.is_open)
        return f'{_paragraph(f"<b>{section.title}</b>")}<div style="{box}">{blocks}</div>'

    body = "".join(map(shown, [*first, *sections(trace)]))
    return f'<div class="phi-explanation"><b>{escaped(summary(trace))}</b>{body}</div>'


def _paragraph(inside: str) -> str:
    return f'<div style="margin: .4em 0">{inside}</div>'


def html_of(parts: Sequence[Section], typeset: Typeset) -> str:
    folds = (
        f"<details{' open' * is_open}><summary>{title}</summary>"
        f"{''.join(_html(block, typeset) for block in blocks)}</details>"
        for title, blocks, is_open in parts
    )
    return f'{_STYLE}<div class="phi-explanation">{"".join(folds)}</div>'


def escaped(text: Any) -> str:
    """Jupyter would typeset what is between two dollar signs, unless each is in an element."""
    return html.escape(str(text)).replace("$", "<span>$</span>")


def _side(side: dict[str, Any], arrow: str, typeset: Typeset) -> str:
    body = typeset(side["latex"]) if side["latex"] else escaped(side["text"])
    where = (
        f"where {typeset(x['latex'])} {escaped(x['words'] or '')}" for x in side.get("where", ())
    )
    return "".join(f'<div style="{_SIDE}">{x}</div>' for x in (arrow + body, *where))


def _html(block: Block, typeset: Typeset) -> str:
    match block:
        case Listing(text):
            return f"<pre>{html.escape(text)}</pre>"
        case Item(heading, points):
            items = "".join(f"<li>{escaped(point)}</li>" for point in points)
            return f"{_paragraph(escaped(heading))}<ul>{items}</ul>"
        case Equation(words, _, latex):
            shown = typeset(rf"\displaystyle {latex}")
            return f'<div>{escaped(words)}<div style="{_SIDE}">{shown}</div></div>'
        case Step(heading, before, after):
            sides = _side(before, "", typeset) + _side(after, "⇒ ", typeset)
            return f"<div>{escaped(heading)}{sides}</div>"
        case Table(header, rows):
            lines = [
                _row(f"<b>{escaped(x)}</b>" for x in header),
                *(_row(map(escaped, x)) for x in rows),
            ]
            return f"<table>{''.join(lines)}</table>"
    return _paragraph(escaped(block))


def _row(cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<td style="text-align: left">{x}</td>' for x in cells) + "</tr>"
