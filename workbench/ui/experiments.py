"""Answering the Experiments view: the log's rows, their plots, and their code."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench import plots
from workbench.config import Config
from workbench.diagnostics.explanation import explained
from workbench.diagnostics.tables import Row, duration, memory, records, times
from workbench.experiments.columns import frame, settings_of
from workbench.experiments.log import LogError, load_log
from workbench.experiments.tables import interval
from workbench.formats.database import FilePath
from workbench.formats.trace import unpacked
from workbench.tuning.confirm import TUNED
from workbench.ui.controls import labels
from workbench.ui.page import Page
from workbench.ui.program import Program
from workbench.ui.saved import Saved
from workbench.ui.turns import TURNS

_MOST_ROWS, _MOST_SAVED = 3000, 30
_PLOTS = {plot.__name__: plot for plot in plots.ALL}


class Experiments:
    """With no log, it has the rows that this workbench measured."""

    def __init__(self, program: Program, log: FilePath | None, page: Page) -> None:
        self._program, self.log = program, None if log is None else Path(log).absolute()
        self._page, self._lock, self.saved = page, threading.Lock(), Saved(page)
        self._rows, self._stamp, self._problem = frame([]), (0, 0), ""

    def add(self, rows: pd.DataFrame) -> None:
        """Rows that this workbench measured."""
        self._merge(rows)
        self.list_results()
        TURNS.add_rows()

    def list_results(self) -> None:
        rows = self.rows()
        self._page.results = self._listed(rows[self._is_own(rows) & (rows.kind != "trial")])[
            -_MOST_SAVED:
        ]

    def last_tuned(self) -> Row | None:
        """The log's latest config for this program that a search has confirmed."""
        rows = self.rows()
        is_tuned = (rows.origin == "confirmation") & (rows.variant == TUNED)
        is_here = rows.device == self._page.options["device"]
        found = rows[self._is_own(rows) & is_tuned & is_here].sort_values("measured_at")
        return next(iter(records(found.tail(1))), None)

    def _settings(self, config: str | None) -> list[str]:
        """Each as the controls name it, if they have it."""
        names = labels(self._page.controls)
        shown = {True: "on", False: "off"}
        return [
            f"{names.get(key, key)}: {shown[x] if isinstance(x, bool) else x}"
            for key, x in settings_of(config or "{}").items()
        ]

    def _listed(self, rows: pd.DataFrame) -> list[dict[str, Any]]:
        return _listed(rows, lambda config: "; ".join(self._settings(config)))

    def _merge(self, rows: pd.DataFrame) -> None:
        with self._lock:
            self._rows = pd.concat([self._rows, rows], ignore_index=True).drop_duplicates("id")

    def rows(self) -> pd.DataFrame:
        if self.log is not None and self.log.exists():
            stat = os.stat(self.log)
            if (stamp := (stat.st_mtime_ns, stat.st_size)) != self._stamp:
                self._stamp, self._problem = stamp, ""
                try:
                    self._merge(load_log(self.log))
                except LogError as error:
                    self._problem = str(error)
        return self._rows

    def row(self, identifier: str) -> Row:
        rows = self.rows()
        (row,) = records(rows[rows.id == identifier])
        return row

    def reply(self, token: str, question: Mapping[str, Any]) -> None:
        try:
            self._page.send({"token": token, "answer": self.answer(question)})
        except Exception as error:
            self._page.send({"token": token, "error": str(error)})

    def answer(self, question: Mapping[str, Any]) -> Any:
        match question:
            case {"about": "rows", "whole": whole}:
                rows = self.rows()
                rows = rows if whole else rows[self._is_own(rows)]
                return {
                    "rows": self._listed(rows),
                    "total": len(rows),
                    "plots": list(_PLOTS),
                    "problem": self._problem,
                }
            case {"about": "plot", "name": name, "ids": ids}:
                rows = self.rows()
                chosen = rows[rows.id.isin(ids)]
                # These two are of the same function at other sizes, or before it was edited.
                if keys := {"scaling": ["program", "digest"], "history": ["program"]}.get(name):
                    chosen = rows.merge(chosen[[*keys, "variant"]].drop_duplicates())
                return _PLOTS[name](chosen).to_json()
            case {"about": "saved"}:
                return self.saved.bundle()
            case {"about": "texts", "id": identifier}:
                row = self.row(identifier)
                return {
                    "config": "".join(f"{x}\n" for x in self._settings(row["config"])),
                    "code": self._code(row),
                }
        raise ValueError("the extension is from another release: reload the page")

    def _is_own(self, rows: pd.DataFrame) -> pd.Series:
        subject = self._program.now.subject
        if subject.is_traceable:
            is_recent = rows.measured_at >= self._program.now.since
            return rows.fingerprint.isin(subject.traced.fingerprints) & is_recent
        return rows.program == subject.name

    def _code(self, row: Row) -> str:
        subject = self._program.now.subject
        if row["config"] is None:
            return "# The workbench did not compile this variant."
        if row["trace"] is not None:
            trace = unpacked(row["trace"])
        elif subject.is_traceable and row["fingerprint"] == subject.fingerprint():
            config = replace(Config.from_row(row), program=None)
            trace = explained(subject, config, include_data=self._page.include_data).trace
        else:
            return "# The log keeps no code for a trial, and this one is of another program."
        return str(trace["scheduled_code"] or trace["code"] or "# It is left to JAX as it is.")


def _listed(rows: pd.DataFrame, settings: Callable[[str | None], str]) -> list[dict[str, Any]]:
    """Each cell is its text, and what it is sorted by. Runs are numbered as they began."""
    rows = rows.sort_values("measured_at")
    runs = {run: k for k, run in enumerate(rows.run.unique(), 1)}
    return [
        {
            "id": row["id"],
            "hasConfig": row["config"] is not None,
            "isConfirmed": row["kind"] != "trial",
            "note": row["message"] or "",
            "cells": {
                "program": _text(f"{row['program']} {row['size'] or ''}".strip()),
                "run": [str(runs[row["run"]]), runs[row["run"]]],
                "variant": _text(row["variant"]),
                "time": [duration(row["time_s"]), row["time_s"]],
                "speedup": [times(row["speedup"]), row["speedup"]],
                "over": _text(row["baseline"]),
                "settings": _text(settings(row["config"])),
                "interval": [interval(row), row["speedup_low"]],
                "status": _text(
                    "unconfirmed"
                    if (row["kind"], row["status"]) == ("trial", "ok")
                    else row["status"]
                ),
                "origin": _text(row["origin"]),
                "compile": [duration(row["compile_s"]), row["compile_s"]],
                "memory": [memory(row["temp_bytes"]), row["temp_bytes"]],
                "device": _text(row["device"]),
                "tags": _text(", ".join(row["tags"])),
                "measured": _text(f"{row['measured_at']:%Y-%m-%d %H:%M:%S}"),
            },
        }
        for row in records(rows.tail(_MOST_ROWS))
    ]


def _text(text: str) -> list[str]:
    return [text, text]
