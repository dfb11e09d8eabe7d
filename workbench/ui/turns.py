"""One measurement or search at a time, among all the workbenches of a kernel.

Two would be in each other's timings. And when a cell is run again, its new workbench has to be able
to stop the search of the old one, which is no longer on the page.
"""

import threading
import weakref

from workbench.ui.page import Page

_ELSEWHERE = "Another workbench is tuning. Stop ends that search."
_STOPPING = "Stopping. The best so far is confirmed, and kept."


class Turns:
    def __init__(self) -> None:
        self.stop, self.running = threading.Event(), ""
        #: It is held while anything is timed, which a profile is too.
        self.quiet = threading.Lock()
        self._lock, self._pages = threading.Lock(), weakref.WeakSet[Page]()
        self._owner: Page | None = None

    def join(self, page: Page) -> None:
        with self._lock:
            self._pages.add(page)
            self._tell(page)

    def say_stopping(self) -> None:
        for page in list(self._pages):
            page.say(_STOPPING)

    def add_rows(self) -> None:
        """They may share a log."""
        for page in list(self._pages):
            page.measurements += 1

    def take(self, job: str, page: Page) -> bool:
        """False if that page is running that very job already, as after a double click."""
        with self._lock:
            if (self.running, self._owner) == (job, page):
                return False
            if self.running:
                raise RuntimeError("a measurement or a search is running already")
            self.stop.clear()
            self._show(job, page)
            return True

    def give_back(self) -> None:
        with self._lock:
            self._show("", None)

    def _show(self, job: str, owner: Page | None) -> None:
        self.running, self._owner = job, owner
        for page in list(self._pages):
            self._tell(page)

    def _tell(self, page: Page) -> None:
        page.running = self.running
        if self.running == "tune" and page is not self._owner:
            page.say(_ELSEWHERE)
        elif page.status in (_ELSEWHERE, _STOPPING):
            page.say("")


TURNS = Turns()
