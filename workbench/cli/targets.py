"""What a command is about: a program, and the config that it is compiled under."""

from contextlib import AbstractContextManager
from pathlib import Path

from workbench.config import Config
from workbench.experiments.programs import Case, program_named


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why."""


def target(spec: str, size: str | None) -> AbstractContextManager[Case]:
    return program_named(spec).at(size)


def config_from(path: Path | None) -> Config:
    try:
        return Config() if path is None else Config.load(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
