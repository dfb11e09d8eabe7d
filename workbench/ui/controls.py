"""The decisions that apply to a program, by loop and by line, the most valuable first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.compiler.passes import order
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.config import Config
from workbench.diagnostics.tables import times
from workbench.diagnostics.trace.document import Trace, fired
from workbench.diagnostics.trace.sources import place_in
from workbench.diagnostics.trace.views import counted
from workbench.tuning.space import decision_of
from workbench.ui.choices import Choices
from workbench.ui.gains import Gains

_LIMITS = (2, 4, 6, 10, 16, 25, 40, 60, 100, 200, 500, 1000, 2000, 5000, 20_000)
#: Estimates within this factor of one another may be the wrong way round.
_CLOSE = 1.25
#: The fields of `Config` that have a control.
_SETTINGS: dict[str, tuple[Sequence[Any], str]] = {
    "phi_calculus": ((True, False), "Rewrite loops and branches."),
    "segment_limit": (_LIMITS, "The largest expression in a segment."),
    "memory_limit": ((2**20, 2**25, 2**28, 2**33), "The most bytes in one loop's tape."),
    "symbolic_budget": (
        (0, 1000, 100_000),
        "The most operations that are differentiated symbolically.",
    ),
}


class Row(NamedTuple):
    """The control of one key of the config."""

    key: str
    help: str
    choices: Sequence[Any]
    #: What it is when left automatic, if that is one thing.
    default: Any
    #: The estimated seconds of the work at its site, under each choice.
    seconds: Mapping[Any, float] = {}
    detail: str = ""

    def compared(self, made: Choices) -> tuple[Any, Any]:
        """A choice, and the plainer one that its gain is stated against."""
        if set(self.choices) == {True, False} and all(type(x) is bool for x in self.choices):
            return True, False
        plain = self.choices[0] if self.seconds else self.default
        own = made.settings.get(self.key, self.default)
        others = [x for x in self.seconds if x != plain]
        return own if own != plain or not others else min(
            others, key=self.seconds.__getitem__
        ), plain

    def worth(self, made: Choices) -> tuple[int, float]:
        """First what saves time, then the close calls, and last what would lose time.

        A rewrite of a loop that is made with no estimate is taken to save time.
        """
        own, plain = self.compared(made)
        if self.seconds.keys() >= {own, plain}:
            gain = self.seconds[plain] / self.seconds[own]
            if gain > _CLOSE:
                return 3, self.seconds[plain] - self.seconds[own]
            return (2, self.seconds[plain]) if gain > 1 / _CLOSE else (0, gain)
        decision = order.current().decisions.get(decision_of(self.key))
        if decision and decision.site == "loop" and self.default is True:
            return 3, 0
        return 1, decision.prior * (1 + (decision.group == "coarsening")) if decision else 2

    def shown(self, made: Choices, gains: Gains) -> dict[str, Any]:
        own, plain = self.compared(made)
        is_estimated = self.seconds.keys() >= {own, plain} and self.seconds[own] > 0
        measured = gains.between(made.settings, self.key, own, plain, self.default)
        manual = made.manual.get(self.key)
        return {
            "key": self.key,
            "name": decision_of(self.key),
            "help": self.help,
            "detail": self.detail,
            "choices": list(dict.fromkeys([*self.choices, *[manual] * (manual is not None)])),
            "default": self.default,
            "manual": manual,
            "tuned": made.tuned.get(self.key),
            "compared": [own, plain],
            "estimated": times(self.seconds[plain] / self.seconds[own]) if is_estimated else None,
            "measured": times(measured) if measured and math.isfinite(measured) else None,
        }


class Group(NamedTuple):
    title: str
    rows: list[Row]
    #: Its place among the trace's `sources`, and among its `own_loops`.
    source: int | None = None
    loop: int | None = None


def controls(trace: Trace, made: Choices, gains: Gains) -> dict[str, Any]:
    placed, whole = _by_place(trace, made), list(_for_the_whole(trace, made))
    for group in (*placed, *whole[:1]):
        group.rows.sort(key=lambda row: row.worth(made), reverse=True)
    placed.sort(key=lambda x: (x.loop is not None, x.rows[0].worth(made)), reverse=True)
    groups = [*placed, *whole]
    keys = {row.key for group in groups for row in group.rows}
    stray = [Row(key, "It has no site here.", [x], None) for key, x in made.settings.items()]
    groups.insert(0, Group("Set, but not used", [row for row in stray if row.key not in keys]))
    return {
        "groups": [
            group._asdict() | {"rows": [row.shown(made, gains) for row in group.rows]}
            for group in groups
            if group.rows
        ]
    }


def labels(shown: Mapping[str, Any]) -> dict[str, str]:
    """For each key that has one of these controls, its name there and its place."""

    def label(group: Mapping[str, Any], row: Mapping[str, Any]) -> str:
        title = group["title"].partition(", ")[0] * (group["source"] is not None)
        place = ", ".join(filter(None, [title[:1].lower() + title[1:], row["detail"]]))
        return str(row["name"]).replace("_", " ") + f" ({place})" * bool(place)

    return {row["key"]: label(x, row) for x in shown.get("groups", ()) for row in x["rows"]}


def _sites(trace: Trace) -> list[dict[str, Any]]:
    """An option that this device does not have is left with one choice."""
    sites = (x for x in trace["decisions"] if x["name"] != USE_PASS.name)
    return [x for x in sites if len(x["choices"]) > 1 or x["set_by"]]


def _row(site: Mapping[str, Any], made: Choices, detail: str = "") -> Row:
    decision = order.current().decisions[site["name"]]
    key = site["name"] + f"@{site['site']}" * (decision.site != "program")
    # A config of the first release has another key for the same site.
    key = site["set_by"] if "@" in (site["set_by"] or "") else key
    default = (
        site["default"] if key == site["name"] else made.settings.get(site["name"], site["default"])
    )
    pairs = zip(site["choices"], site["seconds"] or (), strict=False)
    seconds = {choice: x for choice, x in pairs if x}
    return Row(key, decision.help, site["choices"], default, seconds, detail)


def _by_place(trace: Trace, made: Choices) -> list[Group]:
    groups: dict[tuple[int | None, int | None], Group] = {}
    loops, labels = trace["own_loops"], {x["site"]: x["label"] for x in trace["segments"]}
    derived: dict[int, dict[str, int]] = {}
    for site in _sites(trace):
        decision, source = order.current().decisions.get(site["name"]), site["source"]
        if decision is None or decision.site == "program":
            continue
        owners = [k for k, x in enumerate(loops) if site["site"] in x["sites"]]
        if decision.site == "loop":
            owners += [k for k, x in enumerate(loops) if x["source"] == source]
        loop = next(iter(owners), None)
        detail = labels.get(site["site"], "").replace("_", " ") or site["operation"] or ""
        if loop is not None and site["site"] != next(iter(loops[loop]["sites"]), None):
            made_from = derived.setdefault(loop, {})
            detail = f"derived loop {made_from.setdefault(site['site'], len(made_from) + 1)}"
        source = source if loop is None else loops[loop]["source"]
        if (loop, source) not in groups:
            groups[loop, source] = Group(_title(trace, source, loop), [], source, loop)
        groups[loop, source].rows.append(_row(site, made, detail))
    return list(groups.values())


def _title(trace: Trace, source: int | None, loop: int | None) -> str:
    if source is None:
        return "Generated code"
    place = place_in(trace, source)
    if loop is None:
        return place[0].upper() + place[1:]
    iterations = trace["own_loops"][loop]["trips"]
    return f"Loop on {place}" + (f", {counted(iterations, 'iteration')}" if iterations else "")


def _for_the_whole(trace: Trace, made: Choices) -> Iterator[Group]:
    decisions = order.current().decisions
    sites = [x for x in _sites(trace) if x["name"] in decisions]
    whole = [x for x in sites if decisions[x["name"]].site == "program"]
    options = [x for x in whole if decisions[x["name"]].group == "codegen"]
    settings = (
        Row(name, text, sorted({*choices, usual}) if name != "phi_calculus" else choices, usual)
        for name, (choices, text) in _SETTINGS.items()
        for usual in [getattr(Config(), name)]
    )
    yield Group(
        "The whole program", [*(_row(x, made) for x in whole if x not in options), *settings]
    )
    yield Group("XLA's options", [_row(x, made) for x in options])
    names = {x["name"] for x in sites} | made.settings.keys()
    everywhere = (x for x in decisions.values() if x.name in names and x.site != "program")
    rows = [Row(x.name, x.help, x.choices, None, detail=f"every {x.site}") for x in everywhere]
    yield Group("Everywhere at once", rows)
    yield Group("Whole passes", list(_passes(trace, made)))


def _passes(trace: Trace, made: Choices) -> Iterator[Row]:
    pipeline, changed = order.current(), fired(trace)
    for name in pipeline.optional:
        if (key := f"{USE_PASS.name}@{name}") in made.settings or name in changed:
            usual = made.settings.get(USE_PASS.name, True)
            yield Row(key, pipeline.by_name[name].help, USE_PASS.choices, usual, detail=name)


def searchable(trace: Trace) -> list[str]:
    """The tuner's groups, and then the passes, that have something to decide here."""
    names = {x["name"] for x in _sites(trace)}
    passes = [x for x in order.current().declared if names & {y.name for y in x.decisions}]
    groups = (y.group for x in passes for y in x.decisions if y.name in names)
    return list(dict.fromkeys([*groups, *(x.name for x in passes)]))
