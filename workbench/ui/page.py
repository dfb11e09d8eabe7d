"""The one widget that is drawn, and the state that it shares with the page."""

import json
import traceback
import uuid
from collections import deque
from pathlib import Path
from typing import Any

import anywidget
from traitlets import Bool, Dict, Int, List, Unicode

from workbench.diagnostics.trace.document import Trace
from workbench.diagnostics.trace.redaction import without_data
from workbench.ui.background import is_background

_HERE = Path(__file__).parent
_ASSETS = ("app.js", "app.css", "plotly.js", "viz.js")
_SAVED = "trace findings controls offers options python status failure results outdated".split()
_MOST_UNHEARD = 8


class Page(anywidget.AnyWidget):
    """`extensions/src/live.ts` has the types of these, as the page reads them.

    Only the kernel sets them. The page sends messages, which arrive in order.
    """

    _esm = (_HERE / "loader.js").read_text("utf-8")

    #: Its own id, which the page cannot otherwise read; and its place among the kernel's.
    uid = Unicode().tag(sync=True)
    number = Int().tag(sync=True)
    #: The trace, as JSON. It may be of an earlier config, or lack the parts that take long.
    trace = Unicode().tag(sync=True)
    is_stale = Bool(True).tag(sync=True)
    is_partial = Bool(True).tag(sync=True)
    #: Why all that it shows is of a function that the notebook no longer has.
    outdated = Unicode().tag(sync=True)
    #: What the profile found; or, under "state", why there is none.
    findings = Dict().tag(sync=True)
    controls = Dict().tag(sync=True)
    #: What the toolbar offers, and what is chosen there.
    offers = Dict().tag(sync=True)
    options = Dict().tag(sync=True)
    python = Unicode().tag(sync=True)
    can_undo = Bool(False).tag(sync=True)
    #: The job that a workbench of this kernel is running, and how far this one's search is.
    running = Unicode().tag(sync=True)
    progress = Dict().tag(sync=True)
    #: A cell is in `wait()`, where the kernel may not read the page's messages.
    is_waiting = Bool(False).tag(sync=True)
    status = Unicode().tag(sync=True)
    failure = Dict().tag(sync=True)
    #: It goes up when the log has new rows.
    measurements = Int().tag(sync=True)
    #: The latest confirmed rows, for when there is no kernel to ask; and how often it was saved.
    results = List[Any]().tag(sync=True)
    saves = Int().tag(sync=True)
    #: A question, with the label and the command of the button that says yes.
    prompt = Dict().tag(sync=True)

    #: A notebook may store all of the above, so by default it has none of the user's data.
    include_data = False

    def __init__(self, **state: Any) -> None:
        uid = uuid.uuid4().hex
        self._unseen, self._unheard = set[str](), deque[Any](maxlen=_MOST_UNHEARD)
        super().__init__(model_id=uid, uid=uid, **state)

    def send_state(self, key: Any = None) -> None:
        if is_background():
            self._unseen.update([key] if isinstance(key, str) else key)
        super().send_state(key)

    def send(self, content: Any, buffers: Any = None) -> None:
        self._unheard.extend([content] * is_background())
        super().send(content, buffers)

    def send_again(self) -> bool:
        """Repeat what threads have sent, since some hosts drop that. False if there was nothing."""
        keys = [self._unseen.pop() for _ in range(len(self._unseen))]
        if keys:
            self.send_state(keys)
        while self._unheard:
            self.send(self._unheard.popleft())
        return bool(keys)

    def shown(self) -> dict[str, Any]:
        """What a page with no kernel needs."""
        return {name: getattr(self, name) for name in _SAVED}

    def show(self, trace: Trace) -> None:
        shown = trace if self.include_data else without_data(trace)
        self.trace = json.dumps(shown, separators=(",", ":"))

    def say(self, text: str) -> None:
        self.status = text

    def fail(self, error: Exception | None) -> None:
        """Show an error, with its traceback; or clear the last."""
        if error is None:
            self.failure = {}
            return
        heading, _, rest = f"{type(error).__name__}: {error}".partition("\n")
        frames = "".join(traceback.format_tb(error.__traceback__))
        self.failure = {"heading": heading, "details": f"{rest}\n{frames}".strip()}

    def send_asset(self, name: str) -> None:
        """A host with no extension gets the views' code this way, once for each page."""
        try:
            text = (_HERE / "built" / _ASSETS[_ASSETS.index(name)]).read_bytes()
        except (OSError, ValueError):
            self.send({"asset": name, "error": "the views are not built: pip install the package"})
        else:
            self.send({"asset": name}, [text])
