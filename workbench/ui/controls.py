"""A section of controls for each pass, generated from its declaration."""

import html
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ipywidgets as w

from workbench.config import Config
from workbench.driver import GROUPS, Decision
from workbench.driver.pipeline import Declared
from workbench.passes import order
from workbench.passes.derivative.segments import SEGMENTS
from workbench.trace.document import Trace
from workbench.trace.views import escaped
from workbench.ui.choices import Choices

Change = Callable[[Mapping[str, Any]], None]

#: A dropdown for each of hundreds of sites would take seconds to draw, so they come in pages.
_PAGE = 6
_LIMITS = (2, 4, 6, 10, 16, 25, 40, 60, 100, 200, 500, 1000, 2000, 5000, 20_000)


class Setting(NamedTuple):
    """A field of `Config`, described as a decision is."""

    name: str
    choices: tuple[Any, ...]
    help: str


_SETTINGS = {
    order.PROGRAM.name: (
        Setting("phi_calculus", (True, False), "Rewrite loops and branches."),
        Setting("memory_limit", (2**20, 2**25, 2**28, 2**33), "The bytes of one loop's tape."),
        Setting("symbolic_budget", (0, 1000, 100_000), "The operations that go to SymPy."),
    ),
    SEGMENTS.name: (Setting("segment_limit", _LIMITS, "The largest expression in a segment."),),
}


def styled(widget: Any, name: str) -> Any:
    return widget.add_class(f"phi-{name}")


class Row:
    """The control of one key. Its value is the place of a choice in `_choices`, or -1 for auto."""

    def __init__(self, change: Change, *, is_slider: bool = False) -> None:
        self._change, self._key, self._choices = change, "", list[Any]()
        self._lock, self._is_showing = threading.RLock(), False
        self._label = styled(w.HTML(), "site")
        slider = {"options": [-1], "continuous_update": False}
        self.control = w.SelectionSlider(**slider) if is_slider else w.Dropdown()
        self.control.observe(self._chosen, "value")
        self.widget = styled(w.HBox([self._label, self.control]), "row")

    def show(
        self, key: str, label: str, choices: Sequence[Any], default: Any, made: Choices
    ) -> None:
        manual, is_slider = made.manual.get(key), isinstance(self.control, w.SelectionSlider)
        listed: list[Any] = list(dict.fromkeys([*choices, *[manual] * (manual is not None)]))
        listed = sorted(listed) if is_slider else listed
        options = [(str(choice), k) for k, choice in enumerate(listed)]
        automatic = "auto" if default is None else f"auto: {default}"
        automatic = f"tuned: {made.tuned[key]}" if key in made.tuned else automatic
        if is_slider and manual != default:
            options[listed.index(default)] = automatic, -1
        else:
            options.insert(0, (automatic, -1))
        with self._lock, self.control.hold_sync():
            self._key, self._choices, self._is_showing = key, listed, True
            if tuple(options) != tuple(self.control.options):
                self.control.options = options
            self.control.value = -1 if manual is None else listed.index(manual)
            self.control.tooltip, self._label.value, self._is_showing = key, label, False
        (self.widget.remove_class if manual is None else self.widget.add_class)("phi-manual")

    def _chosen(self, event: Any) -> None:
        with self._lock:
            if self._is_showing:
                return
            changes = {self._key: None if event.new < 0 else self._choices[event.new]}
        self._change(changes)


class Block:
    """One setting, or one decision: at every site, and then at each."""

    def __init__(self, own: Decision[Any] | Setting, change: Change) -> None:
        self._own, self._change, self._shown = own, change, _PAGE
        self._heading = styled(w.HTML(f"<b>{escaped(own.name)}</b> {escaped(own.help)}"), "help")
        self._whole = Row(change, is_slider=own.name == "segment_limit")
        self._rows: list[Row] = []
        self._more = styled(w.Button(), "more")
        self._more.on_click(self._show_more)
        self.widget = styled(w.VBox(), "block")

    def show(self, trace: Trace, made: Choices) -> None:
        own, self._last = self._own, (trace, made)
        sites = [x for x in trace["decisions"] if x["name"] == own.name]
        if isinstance(own, Setting):
            self._whole.show(own.name, "", own.choices, getattr(Config(), own.name), made)
        elif own.site == "program":
            found: Any = sites[0] if sites else {"choices": own.choices, "default": None}
            self._whole.show(own.name, "", found["choices"], found["default"], made)
            sites = []
        else:
            label = f"every {escaped(own.site)}" + ("" if sites else " (none here)")
            self._whole.show(own.name, label, own.choices, None, made)
        shown = sites[: self._shown]
        self._rows += [Row(self._change) for _ in shown[len(self._rows) :]]
        for row, site in zip(self._rows, shown, strict=False):
            default = made.manual.get(own.name, site["default"])
            # A config of the first release has another key for the same site.
            key = site["set_by"] if "@" in (site["set_by"] or "") else f"{own.name}@{site['site']}"
            row.show(key, _place(trace, site), site["choices"], default, made)
        self._more.description = f"Show more: {len(sites) - len(shown)} left"
        rows = [row.widget for row in (self._whole, *self._rows[: len(shown)])]
        self.widget.children = [self._heading, *rows, *[self._more] * (len(sites) > len(shown))]

    def _show_more(self, _: Any) -> None:
        self._shown += 2 * _PAGE
        self.show(*self._last)


def _place(trace: Trace, site: Mapping[str, Any]) -> str:
    labels = {segment["site"]: segment["label"] for segment in trace["segments"]}
    if site["source"] is None:
        return escaped(labels.get(site["site"], site["site"]))
    source = trace["sources"][site["source"]]
    # Several sites can share a line, and their kinds and the tip tell them apart.
    kind = labels.get(site["site"], site["site"].partition("-")[0])
    tip = html.escape(f"{source['text'].strip()}\n{site['site']}")
    return f'<span title="{tip}">line {source["line"]}, {escaped(kind)}</span>'


class Section:
    """Its controls are made when it is first opened."""

    def __init__(self, own: Declared, change: Change) -> None:
        self.declared, self._change = own, change
        self._blocks: dict[str, Block] = {}
        self._help = styled(w.HTML(escaped(own.help)), "help")
        self.widget = w.VBox([self._help])

    def title(self, trace: Trace, made: Choices) -> str:
        names = {each.name for each in self._all()}
        sites = sum(site["name"] in names for site in trace["decisions"])
        counts = {"site" + "s" * (sites != 1): sites} | {
            label: sum(key.partition("@")[0] in names for key in keys)
            for label, keys in (("manual", made.manual), ("tuned", made.tuned))
        }
        summary = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
        return f"{self.declared.name} ({summary})" if summary else self.declared.name

    def show(self, trace: Trace, made: Choices) -> None:
        # An XLA option for another kind of device has no site, and so nothing to control.
        found = {key.partition("@")[0] for key in made.manual} | {
            x["name"] for x in trace["decisions"]
        }
        usable = [x for x in self._all() if self.declared.group != "codegen" or x.name in found]
        for each in usable:
            if each.name not in self._blocks:
                self._blocks[each.name] = Block(each, self._change)
            self._blocks[each.name].show(trace, made)
        self._help.value = escaped(self.declared.help) + " It has no decisions." * (not self._all())
        self.widget.children = [self._help, *(self._blocks[each.name].widget for each in usable)]

    def _all(self) -> list[Decision[Any] | Setting]:
        return [*_SETTINGS.get(self.declared.name, ()), *self.declared.decisions]


class Controls:
    """The passes of one of the tuner's groups at a time."""

    def __init__(self, change: Change) -> None:
        self._change, self._lock = change, threading.RLock()
        self._sections: dict[Declared, Section] = {}
        self._last: tuple[Trace, Choices] = {"decisions": [], "segments": []}, Choices()
        self._group = w.Dropdown(options=GROUPS, description="Passes of")
        self._folds = {group: w.Accordion() for group in GROUPS}
        self.widget = w.VBox()
        self._group.observe(self._show_again, "value")
        for folds in self._folds.values():
            folds.observe(self._show_again, "selected_index")
        self.show(*self._last)

    def show(self, trace: Trace, made: Choices) -> None:
        with self._lock:
            self._last, folds = (trace, made), self._folds[self._group.value]
            # The limit is what most people come to change, so its pass is listed first.
            passes = sorted(order.current().declared, key=lambda each: each.name != SEGMENTS.name)
            sections = [self._section(x) for x in passes if x.group == self._group.value]
            is_first = not folds.children
            folds.children = [section.widget for section in sections]
            folds.titles = [section.title(trace, made) for section in sections]
            if is_first:
                folds.selected_index = 0
            if folds.selected_index is not None:
                sections[folds.selected_index].show(trace, made)
            self.widget.children = [self._group, folds]

    def _section(self, own: Declared) -> Section:
        if own not in self._sections:
            self._sections[own] = Section(own, self._change)
        return self._sections[own]

    def _show_again(self, _: Any) -> None:
        with self._lock:
            self.show(*self._last)
