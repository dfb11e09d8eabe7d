"""Keeping the views and the controls in step with the config, in the background."""

import json
import threading
import time
from functools import partial
from typing import Any, NamedTuple

from workbench import devices
from workbench.api.explanation import explained
from workbench.api.preview import Previewer
from workbench.api.subject import Subject
from workbench.passes import order
from workbench.trace.document import Trace
from workbench.ui.background import JobQueue
from workbench.ui.choices import Choices
from workbench.ui.controls import Controls
from workbench.ui.models import Views
from workbench.ui.toolbar import Toolbar

#: The slow parts of a trace wait this long, in case another change is coming.
_PAUSE_SECONDS = 0.4


class _Wanted(NamedTuple):
    choices: Choices
    device: str


class Analysis:
    """A preview comes first, and then the whole trace. Both are dropped if another is wanted."""

    def __init__(self, subject: Subject, views: Views, controls: Controls, bar: Toolbar) -> None:
        self._subject, self._views, self._controls, self._bar = subject, views, controls, bar
        self._previewer, self._lock = Previewer(subject), threading.RLock()
        self._sites: Trace = {"decisions": [], "segments": []}
        self.queues = JobQueue(self._failed), JobQueue(self._failed)

    def request(self, choices: Choices, device: str) -> None:
        with self._lock:
            self._wanted = wanted = _Wanted(choices, device)
            self._views.is_stale, self._views.used_at = True, time.time()
            self.queues[0].run(partial(self._preview, wanted))

    def _preview(self, wanted: _Wanted) -> None:
        with devices.using(wanted.device):
            trace = self._previewer(wanted.choices.config)
        if trace is not None:
            self._show(wanted, trace, is_partial=True)
        self.queues[1].run(partial(self._whole, wanted, trace is not None))

    def _whole(self, wanted: _Wanted, is_previewed: bool) -> None:
        time.sleep(_PAUSE_SECONDS * is_previewed)
        if wanted is not self._wanted:
            return
        with devices.using(wanted.device):
            explanation = explained(self._subject, wanted.choices.config, every_site=True)
        if not is_previewed:
            self._show(wanted, explanation.trace, is_partial=True)
        if wanted is self._wanted:
            self._show(wanted, explanation.full_trace, is_partial=False)

    def _show(self, wanted: _Wanted, trace: Trace, *, is_partial: bool) -> None:
        with self._lock:
            if wanted is not self._wanted:
                return
            with self._views.hold_sync():
                self._views.trace = json.dumps(trace, separators=(",", ":"))
                self._views.is_stale, self._views.is_partial = False, is_partial
            self._sites = _with_late_sites(trace, self._sites) if is_partial else trace
            self._controls.show(self._sites, wanted.choices)
            self._bar.list_passes()

    def _failed(self, error: Exception) -> None:
        self._bar.fail(error)
        self._views.is_stale = self._views.is_partial = False
        self._controls.show(self._sites, self._wanted.choices)


def _with_late_sites(trace: Trace, earlier: Trace) -> Trace:
    """Until the sites of the last passes are found again, their controls stay as they were."""
    pipeline = order.current()
    passes: list[Any] = [*pipeline.first, *pipeline.passes(pipeline.schedule), *pipeline.last]
    names = {decision.name for each in passes for decision in each.decisions}
    names -= {site["name"] for site in trace["decisions"]}
    late = [site for site in earlier["decisions"] if site["name"] in names]
    return trace | {"decisions": [*trace["decisions"], *late]}
