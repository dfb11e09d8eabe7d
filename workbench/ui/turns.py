"""One measurement or search at a time, among all the workbenches of a kernel.

Two would be in each other's timings. And when a cell is run again, its new workbench has to be able
to stop the search of the old one, which is no longer on the page.
"""

import threading
import weakref

from workbench.ui.toolbar import Toolbar


class Turns:
    def __init__(self) -> None:
        self.stop, self.running = threading.Event(), ""
        self._lock, self._bars = threading.Lock(), weakref.WeakSet[Toolbar]()

    def join(self, bar: Toolbar) -> None:
        with self._lock:
            self._bars.add(bar)
            bar.set_running(self.running)
            if self.running == "tune":
                bar.say("Another workbench is tuning. Stop ends that search.")

    def take(self, job: str) -> None:
        with self._lock:
            if self.running:
                raise RuntimeError("a measurement or a search is running already")
            self.stop.clear()
            self._show(job)

    def give_back(self) -> None:
        with self._lock:
            self._show("")

    def _show(self, job: str) -> None:
        self.running = job
        for bar in self._bars:
            bar.set_running(job)


TURNS = Turns()
