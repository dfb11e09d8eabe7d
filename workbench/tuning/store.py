"""The best choice known at each site, by the site's fingerprint."""

import json
import os
import sqlite3
from contextlib import closing

from workbench import devices
from workbench.config import is_valid_choice
from workbench.formats import STORE_VERSION
from workbench.formats.database import FilePath, check_sound, opened
from workbench.tuning.space import Settings, Trial
from workbench.warning import warn

_TABLE = """CREATE TABLE choices (
    device TEXT, key TEXT, choice TEXT NOT NULL, PRIMARY KEY (device, key))"""


class StoreError(ValueError):
    """The file is damaged, or is no store."""


class Store:
    """With a path, it starts from what earlier searches on this kind of device confirmed."""

    def __init__(self, path: FilePath | None) -> None:
        self._path, self._device = path, devices.current().device_kind
        self.choices: Settings = {}
        self._speedups: dict[str, float] = {}
        if path is None:
            return
        try:
            is_new = not os.path.exists(path) or not os.path.getsize(path)
            with closing(opened(path, "store", STORE_VERSION, [_TABLE] * is_new)) as connection:
                check_sound(connection)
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

    def adopt(self, trial: Trial) -> None:
        """Give today's keys to the choices that were stored for these sites under former ones."""
        found = {
            key: site.former for key, site in trial.sites.items() if site.former in self.choices
        }
        known = {key: self.choices[former] for key, former in found.items() if former}
        self.choices = known | {k: x for k, x in self.choices.items() if k not in found.values()}

    def learn(self, trial: Trial) -> None:
        self.adopt(trial)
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
            with (
                closing(opened(self._path, "store", STORE_VERSION, [_TABLE])) as connection,
                connection,
            ):
                connection.executemany("REPLACE INTO choices VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            warn(f"nothing was stored in {self._path}: {error}", RuntimeWarning)
