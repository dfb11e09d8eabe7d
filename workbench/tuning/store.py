"""The best choice known at each site, by the site's fingerprint."""

import json
import os
import sqlite3
import warnings
from contextlib import closing

import jax

from workbench.experiments.log import opened
from workbench.pipeline.config import is_valid_choice
from workbench.tuning.space import Settings, Trial

FORMAT_VERSION = 1
_TABLE = """CREATE TABLE IF NOT EXISTS choices (
    device TEXT, key TEXT, choice TEXT NOT NULL, PRIMARY KEY (device, key))"""


class StoreError(ValueError):
    """The file is damaged, or is no store."""


class Store:
    """With a path, it starts from what earlier searches on this kind of device confirmed."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path, self._device = path, jax.devices()[0].device_kind
        self.choices: Settings = {}
        self._speedups: dict[str, float] = {}
        if path is None:
            return
        try:
            with closing(self._opened()) as connection:
                rows = connection.execute(
                    "SELECT key, choice FROM choices WHERE device = ?", [self._device]
                )
                stored = {key: json.loads(choice) for key, choice in rows}
        except (sqlite3.Error, ValueError) as error:
            raise StoreError(f"cannot use {path} as a store: {error}") from None
        # A decision of the user's own pass may not be declared in this process.
        self.choices = {
            key: choice for key, choice in stored.items() if is_valid_choice(key, choice)
        }

    def _opened(self) -> sqlite3.Connection:
        assert self._path is not None
        connection = opened(self._path, "store", FORMAT_VERSION)
        connection.execute(_TABLE)
        return connection

    def learn(self, trial: Trial) -> None:
        for key in trial.sites:
            if (trial.speedup or 0) > self._speedups.get(key, 0):
                self._speedups[key] = trial.speedup or 0
                self.choices.pop(key, None)
                self.choices |= {key: trial.settings[key]} if key in trial.settings else {}

    def save(self, winner: Trial) -> None:
        if self._path is None:
            return
        rows = [(self._device, key, json.dumps(x)) for key, x in winner.settings.items()]
        try:
            with closing(self._opened()) as connection, connection:
                connection.executemany("REPLACE INTO choices VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            warnings.warn(
                f"nothing was stored in {self._path}: {error}", RuntimeWarning, stacklevel=3
            )
