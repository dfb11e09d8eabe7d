"""Measuring and tuning for a workbench, in the background."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from workbench import plots
from workbench.api.subject import Subject
from workbench.config import Config
from workbench.experiments import tables
from workbench.experiments.columns import Row, frame, records
from workbench.experiments.compare import compare
from workbench.experiments.runs import Tags, labelled, tags_of
from workbench.tuning.arguments import searched_by
from workbench.tuning.tune import tune
from workbench.ui.analysis import Analysis
from workbench.ui.background import JobQueue, wait_for
from workbench.ui.choices import Choices
from workbench.ui.experiments import Experiments
from workbench.ui.models import Figure
from workbench.ui.toolbar import Toolbar
from workbench.ui.turns import TURNS

#: The Experiments view is drawn again after this many.
_TRIALS_PER_UPDATE = 5
#: For a plot above the controls.
_NARROW = {
    "height": 170,
    "margin": {"l": 30, "r": 8, "t": 30, "b": 25},
    "showlegend": False,
    "xaxis_title_text": "",
    "yaxis_title_text": "",
}


class Jobs:
    def __init__(
        self,
        subject: Subject,
        bar: Toolbar,
        analysis: Analysis,
        experiments: Experiments,
        tags: Tags,
    ) -> None:
        self._subject, self._bar, self._analysis = subject, bar, analysis
        self._experiments, self._tags = experiments, tags_of(tags)
        self.queue, self.figure = JobQueue(bar.fail), Figure()
        TURNS.join(bar)

    def measure(self, config: Config) -> None:
        self._start("measure", partial(self._measure, config))

    def tune(self, choices: Choices, found: Callable[[Config, set[str]], None]) -> None:
        """`found` gets the config that is confirmed, if any, and the decisions searched."""
        self._start("tune", partial(self._tune, choices, self._bar.passes.value, found))

    def stop(self) -> None:
        if TURNS.running == "tune":
            TURNS.stop.set()
            self._bar.say("Stopping. The best so far is confirmed, and kept.")

    def _start(self, name: str, job: Callable[[], pd.DataFrame]) -> None:
        def run() -> None:
            try:
                # Analysis in another thread would be in the timings.
                self._bar.say("Waiting for the analysis…")
                wait_for(self._analysis.queues)
                self._experiments.add(job())
            except Exception:
                self._bar.say("")
                raise
            finally:
                TURNS.give_back()

        TURNS.take(name)
        self.queue.run(run)

    def _options(self) -> dict[str, Any]:
        subject, device = self._subject, self._bar.device.value
        own = {"argnums": subject.argnums, "has_aux": subject.has_aux}
        return own | {"device": device, "log": self._experiments.log, "tags": self._tags}

    def _measure(self, config: Config) -> pd.DataFrame:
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

    def _tune(
        self, choices: Choices, passes: Sequence[str], found: Callable[[Config, set[str]], None]
    ) -> pd.DataFrame:
        bar, rows, kept = self._bar, list[Row](), choices.kept(searched_by(passes))

        def progress(row: Row) -> None:
            rows.append(row)
            self.figure.figure = plots.best_so_far(frame(rows)).update_layout(_NARROW).to_json()
            if row["trial"] % _TRIALS_PER_UPDATE == 0:
                self._experiments.add(frame(rows[-_TRIALS_PER_UPDATE:]))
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
            found(tuned.config, searched_by(passes))
        return tuned.rows
