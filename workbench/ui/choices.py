"""What the controls stand for: the choices made by hand, and those that the tuner made."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from workbench.config import Config
from workbench.experiments.columns import settings_of
from workbench.tuning.space import decision_of

#: The fields of `Config` that are chosen as decisions are.
SETTINGS = frozenset(each.name for each in fields(Config)) - {"decisions", "program", "family"}


@dataclass(frozen=True)
class Choices:
    """Each maps a setting's name, or a key of `Config.decisions`, to its value.

    What is in neither is left to the cost model.
    """

    manual: Mapping[str, Any] = field(default_factory=dict)
    tuned: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config_of(self.settings)  # It raises if they make no config.

    @classmethod
    def of(cls, config: Config) -> "Choices":
        return cls(settings_of(config.to_json()))

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.tuned, **self.manual}

    @property
    def config(self) -> Config:
        return config_of(self.settings)

    def changed(self, changes: Mapping[str, Any]) -> "Choices":
        """With these made by hand. None makes one automatic."""
        manual = {key: x for key, x in {**self.manual, **changes}.items() if x is not None}
        return Choices(manual, _unless_in(manual, self.tuned))

    def kept(self, searched: Collection[str]) -> Config:
        """What a search of these decisions must keep as it is."""
        others = {key: x for key, x in self.tuned.items() if decision_of(key) not in searched}
        return config_of({**others, **self.manual})

    def with_tuned(
        self, config: Config, started: "Choices", searched: Collection[str]
    ) -> "Choices":
        """With the outcome of a search. The controls may have changed since it `started`."""
        found = _unless_in(started.manual, settings_of(config.to_json()))
        tuned = {key: x for key, x in self.tuned.items() if decision_of(key) not in searched}
        tuned |= {key: x for key, x in found.items() if decision_of(key) in searched}
        return Choices(self.manual, _unless_in(self.manual, tuned))


def config_of(settings: Mapping[str, Any]) -> Config:
    own = {key: x for key, x in settings.items() if key in SETTINGS}
    return Config(**own, decisions={key: x for key, x in settings.items() if key not in own})


def _unless_in(manual: Mapping[str, Any], tuned: Mapping[str, Any]) -> dict[str, Any]:
    """A choice by hand at every site also overrules the tuner's at one."""
    return {
        key: x for key, x in tuned.items() if key not in manual and decision_of(key) not in manual
    }
