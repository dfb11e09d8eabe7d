"""Keeping the views, the controls and the profile in step with the config, in the background."""

import threading
import time
from functools import partial
from typing import Any, NamedTuple

from workbench import devices
from workbench.compiler.passes import order
from workbench.diagnostics.explanation import explained
from workbench.diagnostics.findings import findings
from workbench.diagnostics.nans.finding import origins
from workbench.diagnostics.trace.document import Trace
from workbench.diagnostics.trace.literals import HIDDEN
from workbench.diagnostics.trace.redaction import error_without_data
from workbench.ui.background import JobQueue
from workbench.ui.choices import Choices
from workbench.ui.controls import controls, searchable
from workbench.ui.page import Page
from workbench.ui.program import Version
from workbench.ui.turns import TURNS

#: The slow parts of a trace wait this long, in case another change is coming.
_PAUSE_SECONDS = 0.4
#: Unasked, JAX is not made to compile more equations than this.
_MOST_EQUATIONS = 5000
_NO_SITES: Trace = {"decisions": [], "segments": [], "own_loops": [], "stages": []}


class _Wanted(NamedTuple):
    version: Version
    choices: Choices
    device: str


class Analysis:
    """A preview, the whole trace, and then a profile. Each is dropped if another is wanted."""

    def __init__(self, page: Page) -> None:
        self._page, self._lock, self._sites = page, threading.RLock(), _NO_SITES
        self.queues = JobQueue(self._failed), JobQueue(self._failed)
        self.profiling = JobQueue(self._profile_failed)

    def request(self, version: Version, choices: Choices, device: str) -> None:
        with self._lock, self._page.hold_sync():
            self._wanted = wanted = _Wanted(version, choices, device)
            self._page.is_stale, self._page.findings = True, {"state": "waiting"}
            self.show_controls()
            self.queues[0].run(partial(self._preview, wanted))

    def profile(self) -> None:
        """Take the profile again, and leave nothing out."""
        self._page.findings = {"state": "waiting"}
        self.profiling.run(partial(self._profile, self._wanted, None))

    def show_controls(self) -> None:
        with self._lock:
            version, choices, device = self._wanted
            self._page.controls = controls(self._sites, choices, version.on(device)[1])

    def _preview(self, wanted: _Wanted) -> None:
        with devices.using(wanted.device):
            previewer, config = wanted.version.previewer, wanted.choices.config
            if not self._page.trace and (outline := previewer.outline(config)):
                self._page.show(outline)
            trace = previewer(config)
        if trace is not None:
            self._show(wanted, trace, is_partial=True)
        self.queues[1].run(partial(self._whole, wanted, trace is not None))

    def _whole(self, wanted: _Wanted, is_previewed: bool) -> None:
        time.sleep(_PAUSE_SECONDS * is_previewed)
        if wanted is not self._wanted:
            return
        subject = wanted.version.subject
        with devices.using(wanted.device):
            explanation = explained(
                subject,
                wanted.choices.config,
                every_site=True,
                include_data=True,
                written=wanted.version.written,
            )
        if not is_previewed:
            self._show(wanted, explanation.trace, is_partial=True)
        if wanted is self._wanted:
            self._show(wanted, trace := explanation.full_trace, is_partial=False)
            if trace["failure"]:
                self._found(wanted, {"state": "none"})
            elif subject.traced.jaxpr.effects:
                self._found(wanted, {"state": "held", "why": "it has effects, such as printing"})
            elif trace["xla"] is None:
                self._found(wanted, {"state": "held", "why": "it would take long to compile"})
            else:
                self.profiling.run(partial(self._profile, wanted, _MOST_EQUATIONS))

    def _profile(self, wanted: _Wanted, most_equations: int | None) -> None:
        (profiler, gains), subject = wanted.version.on(wanted.device), wanted.version.subject
        warning: dict[str, str] = {}

        def warn(whose: str) -> None:
            warning["warning"] = f"{whose} is not finite. Looking for the cause…"
            self._found(wanted, {"state": "waiting"} | warning)

        with TURNS.quiet, devices.using(wanted.device):
            if wanted is not self._wanted:
                return
            profile = profiler(wanted.choices.config, most_equations, warn)
            self._found(wanted, findings(subject.name, profile, (None, None)) | warning)
            # A later change will have been analysed beside the timing.
            if profile.speedup and wanted is self._wanted:
                gains.add(wanted.choices.settings, profile.speedup.median)
                self.show_controls()
        if not profile.is_finite:
            with devices.using(wanted.device):
                nans = origins(subject, wanted.choices.config)
            found = findings(subject.name, profile, nans)
            if found["nan"] and not self._page.include_data:
                what = error_without_data(found["nan"]["what"])
                found["nan"]["what"] = what + " wb.find_nan gives the numbers." * (HIDDEN in what)
            self._found(wanted, found)

    def _found(self, wanted: _Wanted, found: dict[str, Any]) -> None:
        with self._lock:
            if wanted is self._wanted:
                self._page.findings = {"state": "done"} | found

    def _show(self, wanted: _Wanted, trace: Trace, *, is_partial: bool) -> None:
        with self._lock, (page := self._page).hold_sync():
            if wanted is not self._wanted:
                return
            page.show(trace)
            page.is_stale, page.is_partial = False, is_partial
            self._sites = _with_late_sites(trace, self._sites) if is_partial else trace
            self.show_controls()
            if not is_partial:
                page.offers = page.offers | {"passes": searchable(trace)}

    def _failed(self, error: Exception) -> None:
        self._page.fail(error)
        self._page.is_stale = self._page.is_partial = False
        self._page.findings = {"state": "none"}

    def _profile_failed(self, error: Exception) -> None:
        self._page.fail(error)
        if self._page.findings["state"] == "waiting":
            self._page.findings = {"state": "held", "why": "the last attempt failed"}
        elif warning := self._page.findings.get("warning"):
            self._page.findings = self._page.findings | {"warning": warning.partition(" Look")[0]}


def _with_late_sites(trace: Trace, earlier: Trace) -> Trace:
    """Until the sites of the last passes are found again, their controls stay as they were."""
    pipeline = order.current()
    late = pipeline.passes((*pipeline.schedule, *pipeline.lowering))
    passes: list[Any] = [*pipeline.first, *late, *pipeline.last]
    names = {decision.name for each in passes for decision in each.decisions}
    names -= {site["name"] for site in trace["decisions"]}
    is_same = earlier.get("sources") == trace["sources"]
    kept = [site for site in earlier["decisions"] if site["name"] in names and is_same]
    return trace | {"decisions": [*trace["decisions"], *kept]}
