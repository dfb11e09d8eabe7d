"""`Workbench`: change any decision, see what follows, measure it, and tune it."""

import json
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w

from workbench import devices, plots
from workbench.experiments import tables
from workbench.experiments.columns import Row, frame, records
from workbench.experiments.compare import compare
from workbench.experiments.database import FilePath
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.runs import Tags, labelled, tags_of
from workbench.pipeline.calls import name_of, unbound
from workbench.pipeline.config import Config, checked
from workbench.pipeline.explanation import explained
from workbench.pipeline.order import IN_XLA, PROGRAM, SCHEDULING_PASSES
from workbench.pipeline.preview import Previewer
from workbench.pipeline.subject import Subject
from workbench.pipeline.trace import Trace
from workbench.pipeline.transforms import Argnums, Function
from workbench.tuning.tune import searched_by, tune
from workbench.ui.choices import Choices
from workbench.ui.controls import Controls, styled
from workbench.ui.experiments import Experiments
from workbench.ui.lanes import Lane
from workbench.ui.models import Figure, Views
from workbench.ui.toolbar import Toolbar
from workbench.ui.turns import TURNS

#: The slow parts of a trace wait this long, in case another change is coming.
_PAUSE_SECONDS = 0.4
#: For a plot above the controls.
_NARROW = {
    "height": 170,
    "margin": {"l": 30, "r": 8, "t": 30, "b": 25},
    "showlegend": False,
    "xaxis_title_text": "",
    "yaxis_title_text": "",
}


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
        self._subject, self._tags = Subject(f, args, argnums, has_aux=has_aux), tags_of(tags)
        self._history, self._lock = [Choices.of(checked(config))], threading.RLock()
        self._experiments, self._variable = Experiments(self._subject, log), _variable_for(f)
        self._previewer = Previewer(self._subject)
        self._sites: Trace = {"decisions": [], "segments": []}
        self._bar, self._views, self._controls = Toolbar(), Views(), Controls(self._change)
        names = "preview", "details", "job", "answers"
        self._lanes = {name: Lane(self._failed, queues=name == "answers") for name in names}
        self._views.on_msg(lambda _, message, buffers: self._received(message))
        bar = self._bar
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
        self._figure = Figure()
        left = styled(w.VBox([self._figure, self._controls.widget]), "controls")
        w.dlink(
            (bar.controls, "value"), (left.layout, "display"), lambda on: None if on else "none"
        )
        self.children = [bar.widget, styled(w.HBox([left, self._views]), "body")]
        styled(self, "workbench")
        TURNS.join(bar)
        self._refresh()

    @property
    def config(self) -> Config:
        """What the controls show. Setting it makes each of its decisions manual."""
        return self._history[-1].config

    @config.setter
    def config(self, config: Config) -> None:
        self._push(Choices.of(checked(config)))
        if (
            config.program
            and self._subject.is_traceable
            and config.program != self._subject.fingerprint()
        ):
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
        self._start("measure", partial(self._measure, self.config))

    def tune(self) -> None:
        """Start the search that the toolbar describes. Manual decisions are kept as they are."""
        self._start("tune", partial(self._tune, self._history[-1], self._bar.passes.value))

    def stop(self) -> None:
        """End a search. Its best so far is confirmed and kept."""
        if TURNS.running == "tune":
            TURNS.stop.set()
            self._bar.say("Stopping. The best so far is confirmed, and kept.")

    def wait(self) -> None:
        """Return when all that has been started is done."""
        while busy := [lane for lane in self._lanes.values() if not lane.idle.is_set()]:
            busy[0].idle.wait()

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
            self._wanted = wanted = self.config, self._bar.device.value
            self._bar.fail(None)
            self._bar.undo.disabled = len(self._history) == 1
            self._bar.copy.text = self.python
            self._views.is_stale, self._views.used_at = True, time.time()
            self._lanes["preview"].run(partial(self._preview, wanted))

    def _preview(self, wanted: tuple[Config, str]) -> None:
        with devices.using(wanted[1]):
            trace = self._previewer(wanted[0])
        if trace is not None:
            self._show(wanted, trace, is_partial=True)
        self._lanes["details"].run(partial(self._details, wanted, trace is not None))

    def _details(self, wanted: tuple[Config, str], is_previewed: bool) -> None:
        time.sleep(_PAUSE_SECONDS * is_previewed)
        if wanted is not self._wanted:
            return
        with devices.using(wanted[1]):
            explanation = explained(self._subject, wanted[0], every_site=True)
        if not is_previewed:
            self._show(wanted, explanation.trace, is_partial=True)
        if wanted is self._wanted:
            self._show(wanted, explanation.full_trace, is_partial=False)

    def _show(self, wanted: tuple[Config, str], trace: Trace, *, is_partial: bool) -> None:
        with self._lock:
            if wanted is not self._wanted:
                return
            with self._views.hold_sync():
                self._views.trace = json.dumps(trace, separators=(",", ":"))
                self._views.is_stale, self._views.is_partial = False, is_partial
            self._sites = _with_late_sites(trace, self._sites) if is_partial else trace
            self._controls.show(self._sites, self._history[-1])
            self._bar.list_passes()

    def _failed(self, error: Exception) -> None:
        self._bar.fail(error)
        self._views.is_stale = self._views.is_partial = False
        self._controls.show(self._sites, self._history[-1])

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
                    self._lanes["answers"].run(partial(self._answer, token, question))
        except Exception as error:
            self._bar.fail(error)

    def _answer(self, token: str, question: Mapping[str, Any]) -> None:
        try:
            self._views.send({"token": token, "answer": self._experiments.answer(question)})
        except Exception as error:
            self._views.send({"token": token, "error": str(error)})

    def _start(self, name: str, job: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                # Analysis in another thread would be in the timings.
                self._bar.say("Waiting for the analysis…")
                self._lanes["preview"].idle.wait()
                self._lanes["details"].idle.wait()
                self._experiments.add(job())
            except Exception:
                self._bar.say("")
                raise
            finally:
                self._views.measurements += 1
                TURNS.give_back()

        TURNS.take(name)
        self._lanes["job"].run(run)

    def _options(self) -> dict[str, Any]:
        subject, device = self._subject, self._bar.device.value
        own = {"argnums": subject.argnums, "has_aux": subject.has_aux}
        return own | {"device": device, "log": self._experiments.log, "tags": self._tags}

    def _measure(self, config: Config) -> Any:
        f, args = self._subject.f, self._subject.args
        with labelled(origin="manual"):
            rows = compare(f, *args, config=config, progress=self._bar.say, **self._options())
        theirs, ours = records(rows)
        self._bar.say(
            f"Measured {tables.times(ours['speedup'])} over {ours['baseline']} "
            f"({tables.interval(ours)}): {tables.duration(ours['time_s'])} against "
            f"{tables.duration(theirs['time_s'])}. {' '.join(tables.comparison(rows).notes)}"
        )
        return rows

    def _tune(self, choices: Choices, passes: Sequence[str]) -> Any:
        bar, rows, kept = self._bar, list[Row](), choices.kept(searched_by(passes))

        def progress(row: Row) -> None:
            rows.append(row)
            self._figure.figure = plots.best_so_far(frame(rows)).update_layout(_NARROW).to_json()
            self._views.measurements += row["trial"] % 5 == 0
            if not TURNS.stop.is_set():
                bar.say(
                    f"Trial {row['trial']}, after {row['elapsed_s']:.0f} s: the best is "
                    f"{tables.times(row['best_speedup'])} over the start."
                )

        bar.say("Compiling the baseline and the default…")
        earlier = {key: x for key, x in choices.tuned.items() if key not in Choices.of(kept).manual}
        tuned = tune(
            self._subject.f,
            *self._subject.args,
            budget_s=bar.budget.value,
            strategy=bar.strategy.value,
            schedule=bar.schedule.value,
            config=kept,
            passes=passes,
            enqueue=[earlier] * bool(earlier),
            progress=progress,
            stop=TURNS.stop,
            **self._options(),
        )
        bar.say(f"{'Stopped. ' * TURNS.stop.is_set()}{str(tuned).splitlines()[0]}.")
        # A search that confirmed nothing is no reason to drop what an earlier one found.
        if tuned.tuning_speedup > 1:
            with self._lock:
                self._push(self._history[-1].with_tuned(tuned.config, choices, searched_by(passes)))
        return tuned.rows

    def _save(self) -> None:
        path = Path(self._bar.path.value).expanduser()
        if path.exists() and not _is_config(path):
            raise FileExistsError(f"{path} exists and is not a config, so it is not overwritten")
        path.write_text(self.config.to_json() + "\n", "utf-8")
        self._bar.say(f"Saved the config as {path}.")

    def _load(self) -> None:
        path = Path(self._bar.path.value).expanduser()
        config = Config.from_json(path.read_bytes())
        self._bar.say(f"Loaded the config from {path}.")
        self.config = config


def _variable_for(f: Function) -> str:
    """What the notebook calls `f`. A partial's own name would leave its keywords out."""
    names = (name for name, x in vars(sys.modules["__main__"]).items() if x is f and name[0] != "_")
    return next(names, name_of(f) if unbound(f) is f else "f")


def _is_config(path: Path) -> bool:
    try:
        return Config.from_json(path.read_bytes()) is not None
    except (TypeError, ValueError):
        return False


def _with_late_sites(trace: Trace, earlier: Trace) -> Trace:
    """Until the sites of the last passes are found again, their controls stay as they were."""
    passes: list[Any] = [PROGRAM, *SCHEDULING_PASSES, *IN_XLA]
    names = {decision.name for each in passes for decision in each.decisions}
    names -= {site["name"] for site in trace["decisions"]}
    late = [site for site in earlier["decisions"] if site["name"] in names]
    return trace | {"decisions": [*trace["decisions"], *late]}
