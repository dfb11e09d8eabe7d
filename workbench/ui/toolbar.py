"""The buttons and fields above the views, and the line that says what happened."""

import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from workbench import devices
from workbench.driver import GROUPS
from workbench.passes import order
from workbench.trace.views import escaped
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.strategies import DEFAULT_STRATEGY, STRATEGIES
from workbench.ui.controls import styled
from workbench.ui.models import CopyButton


class Toolbar:
    def __init__(self) -> None:
        self.measure = _button("Measure", "Time this config beside JAX, and log it", "primary")
        self.undo = _button("Undo", "Go back to the last config")
        self.reset = _button("Reset", "Make every decision automatic")
        self.path = w.Text("config.json", tooltip="The config's file")
        self.save = _button("Save", "Write the config to this file")
        self.load = _button("Load", "Read the config from this file")
        self.copy = CopyButton(description="Copy Python")
        self.tune = _button("Tune", "Search the decisions that are automatic", "primary")
        self.stop = _button("Stop", "End the search, and keep its best")
        self.passes = w.Dropdown(tooltip="What to search")
        self.strategy = w.Dropdown(
            options=list(STRATEGIES), value=DEFAULT_STRATEGY, tooltip="Strategy"
        )
        self.schedule = w.Dropdown(options=list(SCHEDULES), value="joint", tooltip="Schedule")
        self.budget = w.BoundedFloatText(30, min=1, max=86_400, description="seconds")
        names, own = list(devices.present()), devices.name_of(devices.current())
        self.device = w.Dropdown(options=names, value=own, tooltip="Device")
        self._status, self._error = styled(w.HTML(), "status"), styled(w.HTML(), "failure")
        self.controls = w.ToggleButton(True, description="Controls", tooltip="Show the controls")
        editing = [
            self.measure,
            self.undo,
            self.reset,
            self.path,
            self.save,
            self.load,
            self.copy,
            self.controls,
        ]
        tuning = [self.tune, self.stop, self.passes, self.strategy, self.schedule, self.budget]
        bars = (styled(w.HBox(each), "toolbar") for each in (editing, [*tuning, self.device]))
        self.widget = w.VBox([*bars, self._status, self._error])
        self.list_passes()

    def list_passes(self) -> None:
        steps = [
            each.name
            for each in order.current().declared
            if each.decisions and each.name not in GROUPS
        ]
        options = (
            ("all passes", GROUPS),
            *((f"all of {group}", (group,)) for group in GROUPS),
            *((f"only {name}", (name,)) for name in steps),
        )
        if options != self.passes.options:
            self.passes.options, self.passes.index = options, 0

    def set_running(self, job: str) -> None:
        self.measure.disabled = self.tune.disabled = bool(job)
        self.stop.disabled = job != "tune"

    def say(self, text: str) -> None:
        self._status.value = escaped(text)

    def fail(self, error: Exception | None) -> None:
        """Show an error, with its traceback folded; or clear the last."""
        if error is None:
            self._error.value = ""
            return
        heading, _, rest = f"{type(error).__name__}: {error}".partition("\n")
        frames = "".join(traceback.format_tb(error.__traceback__))
        self._error.value = (
            f'<details role="alert"><summary>{escaped(heading)}</summary>'
            f"<pre>{escaped(rest)}\n{escaped(frames)}</pre></details>"
        )

    def on_click(self, button: Any, action: Callable[[], Any]) -> None:
        def guarded(_: Any) -> None:
            self.fail(None)
            try:
                action()
            except Exception as error:
                self.fail(error)

        button.on_click(guarded)


def _button(text: str, tooltip: str, style: str = "") -> Any:
    return w.Button(description=text, tooltip=tooltip, button_style=style)
