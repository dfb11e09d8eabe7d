"""`Workbench`: change any decision, see what follows, measure it, and tune it."""

import sys
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w

from workbench.api.calls import Argnums, Function, name_of, unbound
from workbench.api.carrying import fits
from workbench.api.subject import Subject
from workbench.config import Config, checked
from workbench.experiments.database import FilePath
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.runs import Tags
from workbench.ui.analysis import Analysis
from workbench.ui.background import JobQueue, wait_for
from workbench.ui.choices import Choices
from workbench.ui.controls import Controls, styled
from workbench.ui.experiments import Experiments
from workbench.ui.jobs import Jobs
from workbench.ui.models import Views
from workbench.ui.toolbar import Toolbar


class Workbench(w.VBox):
    """Every pass's decisions for the value and gradient of `f`, beside the views of what they do.

    Leave it at the end of a notebook cell. Its work runs in threads, so other cells still run.
    """

    def __init__(
        self,
        f: Function,
        *args: Any,
        argnums: Argnums = 0,
        has_aux: bool = False,
        config: Config | None = None,
        log: FilePath | None = DEFAULT_LOG,
        tags: Tags = None,
    ) -> None:
        super().__init__()
        if not callable(f):
            raise TypeError(f"Expected a callable value, got {f}")
        if argnums is None:
            raise TypeError("argnums must name the arguments to differentiate")
        self._subject = subject = Subject(f, args, argnums, has_aux=has_aux)
        self._variable = _variable_for(f)
        self._history, self._lock = [Choices.of(checked(config))], threading.RLock()
        bar, views, controls = Toolbar(), Views(), Controls(self._change)
        self._bar, self._views = bar, views
        self._analysis = Analysis(subject, views, controls, bar)
        self._experiments, self._answers = (
            Experiments(subject, log, views),
            JobQueue(bar.fail, queues=True),
        )
        self._jobs = Jobs(subject, bar, self._analysis, self._experiments, tags)
        views.on_msg(lambda _, message, buffers: self._received(message))
        for button, action in (
            (bar.measure, self.measure),
            (bar.tune, self.tune),
            (bar.stop, self.stop),
            (bar.undo, self.undo),
            (bar.reset, self.reset),
            (bar.save, self._save),
            (bar.load, self._load),
        ):
            bar.on_click(button, action)
        bar.device.observe(lambda _: self._refresh(), "value")
        left = styled(w.VBox([self._jobs.figure, controls.widget]), "controls")
        w.dlink(
            (bar.controls, "value"), (left.layout, "display"), lambda on: None if on else "none"
        )
        self.children = [bar.widget, styled(w.HBox([left, self._views]), "body")]
        styled(self, "workbench")
        self._refresh()

    @property
    def config(self) -> Config:
        """What the controls show. Setting it makes each of its decisions manual."""
        return self._history[-1].config

    @config.setter
    def config(self, config: Config) -> None:
        self._push(Choices.of(checked(config)))
        if self._subject.is_traceable and not fits(config, self._subject.traced):
            self._bar.say("That config was tuned for another program, so only some of it applies.")

    @property
    def python(self) -> str:
        """Code that makes a workbench in this state, given the function and `args`."""
        subject = self._subject
        options = f"argnums={subject.argnums!r}" + ", has_aux=True" * subject.has_aux
        return (
            f"config = wb.{self.config!r}\n"
            f"value_and_grad = wb.value_and_grad({self._variable}, {options}, config=config)\n"
            f"wb.Workbench({self._variable}, *args, {options}, config=config)\n"
        )

    def undo(self) -> None:
        with self._lock:
            if len(self._history) > 1:
                self._history.pop()
                self._refresh()

    def reset(self) -> None:
        self._push(Choices())

    def measure(self) -> None:
        """Start to time the config beside JAX, and to log it."""
        self._jobs.measure(self.config)

    def tune(self) -> None:
        """Start the search that the toolbar describes. Manual decisions are kept as they are."""
        started = self._history[-1]

        def found(config: Config, searched: set[str]) -> None:
            with self._lock:
                self._push(self._history[-1].with_tuned(config, started, searched))

        self._jobs.tune(started, found)

    def stop(self) -> None:
        """End a search. Its best so far is confirmed and kept."""
        self._jobs.stop()

    def wait(self) -> None:
        """Return when all that has been started is done."""
        wait_for([*self._analysis.queues, self._jobs.queue, self._answers])

    def __repr__(self) -> str:
        return f"Workbench({self._subject.name}, config={self.config!r})"

    def _change(self, changes: Mapping[str, Any]) -> None:
        with self._lock:
            self._push(self._history[-1].changed(changes))

    def _push(self, choices: Choices) -> None:
        with self._lock:
            if choices != self._history[-1]:
                self._history.append(choices)
                self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            self._bar.fail(None)
            self._bar.undo.disabled = len(self._history) == 1
            self._bar.copy.text = self.python
            self._analysis.request(self._history[-1], self._bar.device.value)

    def _received(self, message: Mapping[str, Any]) -> None:
        try:
            match message:
                case {"decide": changes}:
                    self._change(changes)
                case {"load": identifier}:
                    self.config = Config.from_row(self._experiments.row(identifier))
                case {"command": "measure" | "tune" | "stop" | "undo" | "reset" as name}:
                    getattr(self, name)()
                case {"token": token, "question": question}:
                    self._answers.run(partial(self._experiments.reply, token, question))
        except Exception as error:
            self._bar.fail(error)

    def _save(self) -> None:
        path = Path(self._bar.path.value).expanduser()
        if path.exists() and not _is_config(path):
            raise FileExistsError(f"{path} exists and is not a config, so it is not overwritten")
        self.config.save(path)
        self._bar.say(f"Saved the config as {path}.")

    def _load(self) -> None:
        path = Path(self._bar.path.value).expanduser()
        config = Config.load(path)
        self._bar.say(f"Loaded the config from {path}.")
        self.config = config


def _variable_for(f: Function) -> str:
    """What the notebook calls `f`. A partial's own name would leave its keywords out."""
    names = (name for name, x in vars(sys.modules["__main__"]).items() if x is f and name[0] != "_")
    return next(names, name_of(f) if unbound(f) is f else "f")


def _is_config(path: Path) -> bool:
    try:
        return Config.load(path) is not None
    except (TypeError, ValueError):
        return False
