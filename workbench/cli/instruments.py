"""The commands that point at a program's lines."""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from workbench.api.models import subject_of
from workbench.api.subject import Subject
from workbench.cli import output
from workbench.cli.programs import argnums_in
from workbench.cli.targets import config_from, target
from workbench.diagnostics.findings import as_table
from workbench.diagnostics.nans.finding import origins
from workbench.diagnostics.profile.profiling import Profiler, limit_sentence
from workbench.diagnostics.tables import FORMATS, records


@contextmanager
def _subject(options: Namespace, *, seeks_nan: bool = False) -> Iterator[Subject]:
    with target(options.program, options.size) as (f, args, _):
        argnums = argnums_in(options, len(args))
        yield subject_of(f, args, {}, argnums, options.has_aux, seeks_nan=seeks_nan)


def profile(options: Namespace) -> bool:
    """Show the time of each source line, in the coarsened gradient and in JAX's."""
    config = config_from(options.config)
    with _subject(options) as subject:
        found = Profiler(subject)(config)
    if options.json:
        output.print_json(records(found.frame()))
        if sentence := limit_sentence(found.limit):
            output.say(sentence)
    else:
        print(FORMATS[options.format](as_table(subject.name, found)))
    return True


def find_nan(options: Namespace) -> bool:
    """Show where the first NaN or infinity that reaches the value or the gradient arises."""
    config = config_from(options.config)
    with _subject(options, seeks_nan=True) as subject:
        origin, avoided = origins(subject, config)
    if avoided:
        output.say(f"JAX's own result is not finite. {avoided}")
    if options.json:
        output.print_json(origin and asdict(origin, dict_factory=_with_finite_numbers))
    else:
        print(origin or "The value and the gradient are finite.")
    return origin is None


def _with_finite_numbers(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no others."""
    return {k: str(x) if isinstance(x, float) and not math.isfinite(x) else x for k, x in items}
