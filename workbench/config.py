"""Every setting and decision of a compilation."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.compiler.passes import order
from workbench.compiler.rewrite import Choice, Decision
from workbench.compiler.rewrite.context import Settings
from workbench.compiler.rewrite.decisions import UNATTACHED
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.formats.config import is_retired, migrated
from workbench.formats.sites import former_name
from workbench.warning import warn


class ConfigMismatch(ValueError):
    """A config that was tuned for one program is given with another."""


class ConfigWarning(UserWarning):
    """Part of a config has no effect here. The result is right, but may be slower."""


class _Unset(int):
    """A default that the user has not given, and that the tuner may therefore change."""


_SEGMENT_LIMIT = _Unset(1000)


@dataclass(frozen=True)
class Config:
    """How a function is coarsened. What is not set is left to the cost model.

    Attributes:
        phi_calculus: Whether to rewrite loops and branches. Without it, they end segments.
        segment_limit: The largest expression in one segment, in nodes of its tree. `tune` keeps
            one that is given, even if it is the default.
        memory_limit: The bytes that one loop's tape may take before it is checkpointed, and the
            most that work on constant data may take at compile time.
        symbolic_budget: The operations that get symbolic derivatives. Later ones get JAX's.
        strict: Raise where coarsening fails, instead of warning and falling back to JAX.
        decisions: From a decision's name to its choice at every site, or from "name@site" to its
            choice at one. `explain` lists the decisions and sites of a program.
        program: The fingerprint of the program that it is for, which `tune` sets.
        family: What that program has in common with itself at other sizes, which `tune` sets too.
    """

    phi_calculus: bool = True
    segment_limit: int = _SEGMENT_LIMIT
    memory_limit: int = 2**30
    symbolic_budget: int = 20_000
    strict: bool = False
    decisions: Mapping[str, Choice] = field(default_factory=dict)
    program: str | None = None
    family: str | None = None

    def __post_init__(self) -> None:
        for name in ("phi_calculus", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name, least in (("segment_limit", 1), ("memory_limit", 1), ("symbolic_budget", 0)):
            value = _whole(getattr(self, name))
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
            object.__setattr__(self, name, value if isinstance(value, _Unset) else int(value))
        for name in ("program", "family"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a fingerprint or None, not {value!r}")
        if self.program is None:
            object.__setattr__(self, "family", None)
        if not isinstance(self.decisions, Mapping):
            raise TypeError(f"decisions must map names to choices, not be {self.decisions!r}")
        decisions = {key: _whole(choice) for key, choice in self.decisions.items()}
        if retired := [key for key in decisions if is_retired(key)]:
            decisions = {key: choice for key, choice in decisions.items() if key not in retired}
            warn(
                "loops are now compiled to the workbench's own kernels, so these decisions no "
                f"longer apply: {', '.join(retired)}. The rest of the config does",
                ConfigWarning,
            )
        for key, choice in decisions.items():
            _check_decision(key, choice)
        object.__setattr__(self, "decisions", MappingProxyType(decisions))

    @property
    def sets_segment_limit(self) -> bool:
        """Whether `segment_limit` was given."""
        return not isinstance(self.segment_limit, _Unset)

    @property
    def _sets_default_limit(self) -> bool:
        return self.sets_segment_limit and self.segment_limit == _SEGMENT_LIMIT

    def key(self, decision: str, site: str) -> str | None:
        """The key of `decisions` that sets a decision at a site, which may have its former name."""
        if (key := f"{decision}@{site}") in self.decisions:
            return key
        if decision in self._sited:
            key = f"{decision}@{former_name(site)}"
        return next((x for x in (key, decision) if x in self.decisions), None)

    @cached_property
    def _sited(self) -> set[str]:
        return {key.partition("@")[0] for key in self.decisions if "@" in key}

    def choice(self, decision: str, site: str) -> Choice | None:
        """What is set for a decision at a site, or None if it is left to the cost model."""
        return self.decisions.get(self.key(decision, site) or "")

    def is_set(self, decision: str, site: str) -> bool:
        """Whether a decision is set at this very site, and not only at all of them."""
        return "@" in (self.key(decision, site) or "")

    def decides(self, *names: str) -> bool:
        """Whether it sets any of these decisions, at any site."""
        return any(key.partition("@")[0] in names for key in self.decisions)

    def with_decision(self, decision: str, choice: Choice, site: str | None = None) -> "Config":
        """A copy with one more decision made, at one site or at all."""
        key = decision if site is None else f"{decision}@{site}"
        return replace(self, decisions={**self.decisions, key: choice})

    def to_json(self) -> str:
        version = 3 if self._sets_default_limit else 2 if self.family else 1
        return json.dumps({"version": version, **self._settings()}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON."""
        Path(path).write_text(self.to_json() + "\n", "utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read what `save` wrote, or what was typed in its form."""
        try:
            return cls.from_json(Path(path).read_bytes())
        except (TypeError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> "Config":
        """The inverse of `to_json`. What the text leaves out has its default."""
        try:
            settings = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except ValueError as error:
            raise ValueError(f"the config is not valid JSON: {error}") from None
        if not isinstance(settings, dict):
            raise ValueError("the config must be a JSON object")
        settings = migrated(settings)
        known = [each.name for each in fields(cls)]
        for key in settings:
            if key not in known:
                raise ValueError(unknown("setting", key, known))
        return cls(**settings)

    @classmethod
    def from_row(cls, row: Any) -> "Config":
        """The config of a row of the log."""
        if not isinstance(row["config"], str):
            raise ValueError(
                f"{row['variant']!r} is not compiled by the workbench, so it has no config"
            )
        return cls.from_json(row["config"])

    def _settings(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.family is None:
            del plain["family"]
        return plain | {"decisions": dict(sorted(self.decisions.items()))}

    def __hash__(self) -> int:
        return hash(json.dumps(self._settings()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Config.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        defaults = Config()._settings()
        changed = (
            f"{key}={value!r}"
            for key, value in self._settings().items()
            if value != defaults.get(key) or (key == "segment_limit" and self._sets_default_limit)
        )
        return f"Config({', '.join(changed)})"


def _whole(value: Any) -> Any:
    """pandas writes a column of whole numbers as floats, and gives NumPy's scalars."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def listed(config: Settings, keys: Iterable[str]) -> str:
    """Some of its decisions, for a message."""
    return ", ".join(f"{key}={config.decisions[key]!r}" for key in keys)


def checked(config: object) -> Config:
    """The `config` argument of a public function."""
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a workbench.Config or None, not {type(config).__name__}")
    return Config() if config is None else config


def is_valid_choice(key: str, choice: Any) -> bool:
    """Whether `key` is a decision or `segment_limit`, and can have this choice."""
    try:
        Config(segment_limit=choice) if key == "segment_limit" else _check_decision(key, choice)
    except (TypeError, ValueError):
        return False
    return True


def decision_named(key: str) -> Decision[Any]:
    """The decision that a key of `Config.decisions` sets."""
    name, known = str(key).partition("@")[0], order.current().decisions
    if (decision := known.get(name) or UNATTACHED.get(name)) is None:
        raise ValueError(unknown("decision", name, known))
    return decision


def _check_decision(key: str, choice: Any) -> None:
    name, choices = (decision := decision_named(key)).name, decision.choices
    if not any(type(choice) is type(each) and choice == each for each in choices):
        raise ValueError(
            f"decision {name!r} takes one of {', '.join(map(repr, choices))}, not {choice!r}"
        )
    if decision is USE_PASS and "@" in key:
        check_optional(key.partition("@")[2])


def check_optional(name: str) -> None:
    if name not in (pipeline := order.current()).by_name:
        raise ValueError(unknown("pass", name, pipeline.optional))
    if name not in pipeline.optional:
        raise ValueError(f"the pass {name!r} has no switch, since a right answer depends on it")


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are: {', '.join(sorted(known))}"
    return f"there is no {kind} {name!r}; {hint}"
