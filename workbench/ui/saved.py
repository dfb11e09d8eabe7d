"""A workbench's last views and results as an output, which a saved or exported notebook keeps."""

import html
import json
import threading
from typing import Any

from IPython.display import display, update_display

from workbench.diagnostics.trace import views
from workbench.ui.page import Page

#: The extension shows the live workbench for this, if there is one, and otherwise what is saved.
MIME_TYPE = "application/vnd.phi-workbench.workbench"
_COLUMNS = "variant", "settings", "time", "speedup", "interval", "over"


class Saved:
    def __init__(self, page: Page) -> None:
        self._page, self._lock, self._is_displayed = page, threading.Lock(), False
        self._state: dict[str, Any] = {}

    def display(self, live: dict[str, Any]) -> None:
        """Two outputs, since a host without the extension draws an output anew if it is updated."""
        with self._lock:
            self._is_displayed = True
            display(live | {MIME_TYPE: json.dumps({"uid": self._page.uid})}, raw=True)
            display(self.bundle(), raw=True, display_id=self._page.uid)

    def update(self, *, is_forced: bool = False) -> None:
        """What is still being analysed is not saved, so that the last whole state stays."""
        page = self._page
        with self._lock:
            state = page.shown()
            if self._is_displayed and not page.is_partial and (is_forced or state != self._state):
                self._state = state
                page.saves += 1
                update_display(self.bundle(), raw=True, display_id=page.uid)

    def bundle(self) -> dict[str, str]:
        page, state = self._page, self._page.shown()
        trace, verdict = json.loads(state["trace"] or "null"), state["findings"].get("verdict")
        nan, cells = state["findings"].get("nan") or {}, [x["cells"] for x in state["results"]]
        results = views.Table(_COLUMNS, [[row[name][0] for name in _COLUMNS] for row in cells])
        sentences = [verdict, nan.get("heading"), state["failure"].get("heading"), state["status"]]
        sections = [
            views.Section("Results", [*filter(None, sentences), *[results] * bool(cells)]),
            views.Section("Python for this state", [views.Listing(state["python"])], False),
        ]
        body = views.as_html(trace, sections) if trace else "The workbench has not finished."
        return {
            MIME_TYPE: json.dumps({"uid": page.uid, "saves": page.saves, "state": state}),
            "text/html": f'<div class="phi-saved-{html.escape(page.uid)}">{body}</div>',
            "text/plain": verdict or "",
        }
