"""What a command is about: a program, and the config that it is compiled under."""

from argparse import Namespace
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from workbench.config import Config
from workbench.experiments import rivals
from workbench.experiments.programs import Case, function_in, program_named


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why."""


def target(spec: str, size: str | None) -> AbstractContextManager[Case]:
    return program_named(spec).at(size)


def rivals_from(options: Namespace) -> dict[str, Any]:
    """The keywords of `compare` that say which rivals it has."""
    own = {x: function_in(x) if ":" in x or x.endswith(".py") else x for x in options.rival}
    try:
        return {"rivals": rivals.named(own), "rival_timeout_s": options.rival_timeout}
    except ValueError as error:
        raise UsageError(f"{error} For your own, write FILE.py:NAME.") from None


def config_from(path: Path | None) -> Config:
    try:
        return Config() if path is None else Config.load(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
