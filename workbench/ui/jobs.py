"""Measuring and tuning for a workbench, in the background."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from workbench.compiler.rewrite import GROUPS
from workbench.config import Config
from workbench.diagnostics.tables import Row, records, times
from workbench.experiments import tables
from workbench.experiments.columns import frame
from workbench.experiments.compare import compare
from workbench.experiments.runs import Tags, labelled, tags_of
from workbench.tuning.arguments import searched_by
from workbench.tuning.tune import tune
from workbench.ui.analysis import Analysis
from workbench.ui.background import JobQueue, wait_for
from workbench.ui.choices import Choices
from workbench.ui.experiments import Experiments
from workbench.ui.page import Page
from workbench.ui.program import Program
from workbench.ui.turns import TURNS

#: The Experiments view is drawn again after this many.
_TRIALS_PER_UPDATE = 5


class Jobs:
    def __init__(
        self, program: Program, page: Page, analysis: Analysis, experiments: Experiments, tags: Tags
    ) -> None:
        self._program, self._page, self._analysis = program, page, analysis
        self._experiments, self._tags = experiments, tags_of(tags)
        self.queue = JobQueue(page.fail)
        TURNS.join(page)

    def measure(self, choices: Choices, is_current: Callable[[], bool]) -> None:
        self._start("measure", partial(self._measure, choices, is_current))

    def tune(self, choices: Choices, found: Callable[[Config, set[str]], None]) -> None:
        """`found` gets the config that is confirmed, if any, and the decisions searched."""
        self._start("tune", partial(self._tune, choices, found))

    def stop(self) -> None:
        if TURNS.running == "tune":
            TURNS.stop.set()
            TURNS.say_stopping()

    def _start(self, name: str, job: Callable[[dict[str, Any]], pd.DataFrame]) -> None:
        def run(options: dict[str, Any]) -> None:
            try:
                # Analysis in another thread would be in the timings.
                self._page.say("Waiting for the analysis…")
                wait_for(self._analysis.queues)
                self._program.renew()
                wait_for([*self._analysis.queues, self._analysis.profiling])
                with TURNS.quiet:
                    self._experiments.add(job(options))
                self._analysis.show_controls()
            except Exception:
                self._page.say("")
                raise
            finally:
                self._page.progress = {}
                TURNS.give_back()

        if TURNS.take(name, self._page):
            self.queue.run(partial(run, self._page.options))

    def _shared(self, options: dict[str, Any]) -> dict[str, Any]:
        subject = self._program.now.subject
        own = {"argnums": subject.argnums, "has_aux": subject.has_aux}
        own["include_data"] = self._page.include_data
        return own | {"device": options["device"], "log": self._experiments.log, "tags": self._tags}

    def _measure(
        self, choices: Choices, is_current: Callable[[], bool], options: dict[str, Any]
    ) -> pd.DataFrame:
        version, say = self._program.now, self._page.say
        f, args = version.subject.f, version.subject.args
        with labelled(origin="manual"):
            own = {"config": choices.config, "progress": say, "rivals": options["rivals"]}
            rows = compare(f, *args, **own, **self._shared(options))
        _, ours, *rivals = records(rows)
        version.on(options["device"])[1].add(choices.settings, ours["speedup"])
        result = (
            f"Measured {times(ours['speedup'])} over {ours['baseline']}, with a 95% interval of "
            f"{tables.interval(ours)}."
        )
        for rival in rivals:
            said = f"Over {rival['variant']} it is {tables.over(ours, rival)}."
            is_timed = rival["status"] == ours["status"] == "ok"
            result += f" {said}" if is_timed else f" As for {rival['variant']}, {rival['message']}"
        result += f" Note: {ours['message']}" * bool(ours["message"])
        result += " It is too brief to say much: try a larger size." * bool(ours["at_call_cost"])
        say(result if is_current() else "The config before your change is now in Experiments.")
        return rows

    def _tune(
        self, choices: Choices, found: Callable[[Config, set[str]], None], options: dict[str, Any]
    ) -> pd.DataFrame:
        page, version, rows = self._page, self._program.now, list[Row]()
        passes = [options["passes"]] if options["passes"] else GROUPS
        kept, began = choices.kept(searched_by(passes)), time.monotonic()

        def progress(row: Row) -> None:
            rows.append(row)
            page.progress = {"spent": time.monotonic() - began, "budget": options["budget"]}
            if row["trial"] % _TRIALS_PER_UPDATE == 0:
                self._experiments.add(frame(rows[-_TRIALS_PER_UPDATE:]))
            if not TURNS.stop.is_set():
                best = times(row["best_speedup"])
                page.say(f"Trial {row['trial']}: the best is {best} over the start, unconfirmed.")

        page.say("Compiling the baseline and the default…")
        page.progress = {"spent": 0, "budget": options["budget"]}
        earlier = {key: x for key, x in choices.tuned.items() if key not in Choices.of(kept).manual}
        tuned = tune(
            version.subject.f,
            *version.subject.args,
            budget_s=options["budget"],
            strategy=options["strategy"],
            schedule=options["schedule"],
            config=kept,
            passes=passes,
            enqueue=[earlier] * bool(earlier),
            progress=progress,
            stop=TURNS.stop,
            **self._shared(options),
        )
        # A search that confirmed nothing is no reason to drop what an earlier one found.
        if tuned.tuning_speedup > 1:
            version.on(options["device"])[1].add_search(tuned)
            found(tuned.config, searched_by(passes))
        page.say(f"{'Stopped. ' * TURNS.stop.is_set()}{str(tuned).splitlines()[0]}.")
        return tuned.rows
