"""A workbench's program as it is now. A function's meaning changes with the globals it reads."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd

from workbench.api.subject import Subject
from workbench.api.traced import contents_of
from workbench.diagnostics.formulas.written import Written
from workbench.diagnostics.preview import Previewer
from workbench.diagnostics.profile.profiling import Profiler
from workbench.ui.gains import Gains


class Version:
    """All that is kept of one program."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.previewer = subject, Previewer(subject)
        self.written = Written(subject.pure)
        #: The log's earlier rows with its fingerprint are of other data.
        self.since = pd.Timestamp(0, tz="UTC")
        self._by_device: dict[str, tuple[Profiler, Gains]] = {}

    def on(self, device: str) -> tuple[Profiler, Gains]:
        return self._by_device.setdefault(device, (Profiler(self.subject), Gains()))


class Program:
    def __init__(self, subject: Subject, on_change: Callable[[], None]) -> None:
        self.now, self._on_change, self._lock = Version(subject), on_change, threading.Lock()

    def renew(self) -> None:
        """Trace the function again, and start afresh if it has become another program."""
        with self._lock:
            old, new = self.now.subject, replace(self.now.subject)
            if new.is_traceable and (not old.is_traceable or _contents(new) != _contents(old)):
                self.now = Version(new)
                if old.is_traceable and old.fingerprint() == new.fingerprint():
                    self.now.since = pd.Timestamp.now("UTC")
                self._on_change()


def _contents(subject: Subject) -> list[Any]:
    return contents_of(subject.traced.jaxpr)
