"""`Workbench`: change any decision, see what follows, measure it, and tune it."""

import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import ipywidgets

from workbench import devices
from workbench.api.calls import Argnums, Function
from workbench.api.carrying import fits
from workbench.api.data import config_for
from workbench.api.models import posterior_of, subject_of
from workbench.config import Config, checked
from workbench.diagnostics.tables import times
from workbench.experiments import rivals
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.runs import Tags, tags_of
from workbench.formats.database import FilePath
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.strategies import DEFAULT_STRATEGY, STRATEGIES
from workbench.ui import notebook
from workbench.ui.analysis import Analysis
from workbench.ui.background import JobQueue, wait_for
from workbench.ui.choices import Choices
from workbench.ui.experiments import Experiments
from workbench.ui.files import ConfigFiles
from workbench.ui.jobs import Jobs
from workbench.ui.page import Page
from workbench.ui.program import Program
from workbench.ui.turns import TURNS

_COMMANDS = ("measure", "tune", "stop", "undo", "reset")
_WIDGET = "application/vnd.jupyter.widget-view+json"
_numbers, _made = itertools.count(1), weakref.WeakValueDictionary[int, "Workbench"]()


class Workbench(ipywidgets.VBox):
    """Where the time of the value and gradient of `f` goes, what was done, and what can be changed.

    A NumPyro model takes its own arguments and `keywords`, and its potential energy is shown.

    Leave it at the end of a notebook cell. Its work runs in threads, so other cells still run.
    A notebook may store what it shows. That and its rows hold your data only with `include_data`.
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
        include_data: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__()
        if argnums is None:
            raise TypeError("argnums must name the arguments to differentiate")
        subject, self.keywords = subject_of(f, args, keywords, argnums, has_aux), keywords
        self.f, self.args, self._call = f, args, notebook.Call(f, args, inspect.stack(0)[1].frame)
        self._logging = _logging_as_source(log, tags)
        self._history, self._lock = [Choices.of(checked(config_for(f, config)))], threading.RLock()
        self._program = Program(subject, self._renewed)
        self._page = page = _new_page()
        page.include_data = include_data
        self._analysis, self._experiments = Analysis(page), Experiments(self._program, log, page)
        self._jobs = Jobs(self._program, page, self._analysis, self._experiments, tags)
        self._answers = JobQueue(page.fail, queues=True)
        self._offered, self._has_news = Choices(), False
        self._files, self._saved = ConfigFiles(page), self._experiments.saved
        for queue in self._queues:
            queue.after = self._saved.update
        self._changes = notebook.Changes(f, self._noticed)
        page.on_msg(lambda _, message, buffers: self._received(message))
        page.observe(self._options_changed, "options")
        self.children, _made[page.number] = [page], self
        self._refresh()
        self._answers.run(self._offer_tuned)

    @property
    def _queues(self) -> list[JobQueue]:
        return [*self._analysis.queues, self._analysis.profiling, self._jobs.queue, self._answers]

    @staticmethod
    def numbered(number: int) -> "Workbench":
        """One of this kernel's, counted from 1. `python` needs it for what has no variable."""
        return _made[number]

    @property
    def config(self) -> Config:
        """What the controls show. Setting it makes each of its decisions manual."""
        return self._history[-1].config

    @config.setter
    def config(self, config: Config) -> None:
        self._push(Choices.of(checked(config)))
        subject = self._program.now.subject
        if subject.is_traceable and not fits(config, subject.traced):
            self._page.say("That config was tuned for another program, so only some of it applies.")

    @property
    def python(self) -> str:
        """Code that makes a workbench in this state, in this notebook."""
        subject, own = self._program.now.subject, f"wb.Workbench.numbered({self._page.number})"
        f, *args = self._call.as_source(own)
        options = f"argnums={subject.argnums!r}" + ", has_aux=True" * subject.has_aux
        data = self._logging + ", include_data=True" * self._page.include_data
        use = f"value_and_grad = wb.value_and_grad({f}, {options}, config=config)"
        if posterior_of(subject.f):
            use, options = f"bound_model = wb.bind({f}, config=config)", ""
            args += notebook.keywords_as_source(self.keywords, own)
        return (
            "import workbench as wb\n\n"
            f"config = wb.{self.config!r}\n"
            f"{use}\n"
            f"wb.Workbench({', '.join(filter(None, [f, *args, options]))}, config=config{data})\n"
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
        started = self._history[-1]
        self._jobs.measure(started, lambda: self._history[-1] == started)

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
        """Return when all that has been started is done. An interrupt stops a search."""
        queues, self._page.is_waiting = self._queues, True
        try:
            wait_for(queues)
        except KeyboardInterrupt:
            if TURNS.running != "tune":
                raise
            self._page.is_waiting = False
            self.stop()
            wait_for(queues)
        finally:
            self._page.is_waiting = False

    def close(self) -> None:
        if hasattr(self, "_changes"):
            self._changes.close()
            self._page.close()
        super().close()

    def __repr__(self) -> str:
        return f"Workbench({self._program.now.subject.name}, config={self.config!r})"

    def _ipython_display_(self, **_: Any) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        self._saved.display({_WIDGET: view, "text/plain": repr(self)})

    def _offer_tuned(self) -> None:
        self._experiments.list_results()
        row = self._experiments.last_tuned()
        if (
            row
            and (found := Choices.of(Config.from_row(row))).settings != self._history[-1].settings
        ):
            self._offered = Choices(tuned=found.settings)
            text = (
                f"A search on {row['measured_at']:%Y-%m-%d} found a config that is "
                f"{times(row['speedup'])} as fast as {row['baseline']}."
            )
            self._page.prompt = {"text": text, "label": "Use it", "command": "restore"}

    def _change(self, changes: Mapping[str, Any]) -> None:
        with self._lock:
            self._push(self._history[-1].changed(changes))

    def _push(self, choices: Choices) -> None:
        with self._lock:
            if choices != self._history[-1]:
                self._history.append(choices)
                self._refresh()

    def _refresh(self) -> None:
        with self._lock, (page := self._page).hold_sync():
            page.fail(None)
            # What it says of a measurement is of the config that is being left.
            page.status = page.status if TURNS.running else ""
            page.can_undo, page.python = len(self._history) > 1, self.python
            self._analysis.request(self._program.now, self._history[-1], page.options["device"])

    def _options_changed(self, change: Any) -> None:
        if change.old["path"] != change.new["path"]:
            self._page.prompt = {}
        if change.old["device"] != change.new["device"]:
            self._refresh()

    def _noticed(self, redefined: str | None, has_changed: bool) -> None:
        page = self._page
        page.python = self.python
        page.outdated = f"{redefined} has been set anew, and this is the earlier one." * bool(
            redefined
        )
        if has_changed:
            self._answers.run(self._program.renew)
            page.send({"is_busy": True})

    def _polled(self) -> None:
        """A host may drop what threads send, so a page without the extension asks for it."""
        is_busy = bool(TURNS.running) or not all(queue.idle.is_set() for queue in self._queues)
        self._has_news |= self._page.send_again()
        if self._has_news and not is_busy:
            self._has_news = False
            self._saved.update(is_forced=True)
        self._page.send({"is_busy": is_busy})

    def _renewed(self) -> None:
        self._refresh()
        self._page.measurements += 1
        self._page.say("Something that it reads has changed, so it is now another program.")

    def _received(self, message: Mapping[str, Any]) -> None:
        try:
            match message:
                case {"asset": name}:
                    self._page.send_asset(name)
                case {"poll": _}:
                    self._polled()
                case {"choose": options}:
                    self._page.options = self._page.options | options
                case {"decide": changes}:
                    self._change(changes)
                case {"load": identifier}:
                    self.config = Config.from_row(self._experiments.row(identifier))
                case {"command": name}:
                    self._page.fail(None)
                    self._obey(name)
                case {"token": token, "question": question}:
                    self._answers.run(partial(self._experiments.reply, token, question))
        except Exception as error:
            self._page.fail(error)

    def _obey(self, command: str) -> None:
        self._page.prompt = {} if command != "stop" else self._page.prompt
        if command in _COMMANDS:
            getattr(self, command)()
        elif command == "profile":
            self._analysis.profile()
        elif command == "restore":
            self._push(self._offered.changed(self._history[-1].manual))
        elif command in ("save", "replace"):
            self._files.save(self.config, is_confirmed=command == "replace")
        elif command == "load":
            self._page.say("")
            self.config = self._files.load()
            self._page.say(
                f"Loaded the config from {self._files.path}. {self._page.status}".strip()
            )


def _logging_as_source(log: FilePath | None, tags: Tags) -> str:
    own = f", log={log and os.fspath(log)!r}" * (log is not DEFAULT_LOG)
    return own + f", tags={list(tags_of(tags))!r}" * bool(tags)


def _new_page() -> Page:
    offers: dict[str, Iterable[str]] = {
        "strategy": STRATEGIES,
        "schedule": SCHEDULES,
        "device": devices.present(),
        "passes": (),
        "rivals": rivals.NAMES,
    }
    options = {"strategy": DEFAULT_STRATEGY, "schedule": "joint", "passes": "", "budget": 30}
    options["rivals"] = []
    return Page(
        number=next(_numbers),
        offers={name: list(own) for name, own in offers.items()},
        options=options | {"device": devices.name_of(devices.current()), "path": "config.json"},
    )
