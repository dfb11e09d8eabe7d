"""The commands and their flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.cli import doctor, instruments, lab, logs, programs, sweeps
from workbench.compiler.rewrite import GROUPS
from workbench.diagnostics.tables import FORMATS
from workbench.experiments import rivals
from workbench.experiments.history import NOISE
from workbench.experiments.log import DEFAULT_LOG
from workbench.gallery import EXAMPLES
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.strategies import DEFAULT_STRATEGY, STRATEGIES
from workbench.version import __version__

Add = Callable[..., Any]

_PROGRAM = (
    f"a gallery program ({', '.join(EXAMPLES)}), or FILE.py:NAME for a function of your own. "
    "The file supplies its arguments as NAME_args or example_args"
)
_SIZE = "a size of the gallery program (default: large), or a number for NAME_args to take"
_STATUS = (
    "The exit status is 1 if a program fails, differs, gives a NaN or is slower than --against "
    "allows, and 2 for a wrong request."
)


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        prog="workbench",
        description="Coarsen a JAX gradient, show how, time it, tune it, and report on it.",
        epilog=_STATUS,
    )
    whole.add_argument("--version", action="version", version=__version__)
    whole.set_defaults(device=None, rules=[], self_test=None)
    commands = whole.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], bool], *groups: Callable[[Add], None]) -> Add:
        # No abbreviations: a later release could not add a flag without breaking one.
        own = commands.add_parser(
            run.__name__.replace("_", "-"),
            help=run.__doc__,
            description=run.__doc__,
            allow_abbrev=False,
        )
        own.set_defaults(run=run)
        own.add_argument("--json", action="store_true", help="print JSON instead of text")
        for group in groups:
            group(own.add_argument)
        return own.add_argument

    add = command(programs.explain, _one_program, _device, _data)
    add("--output", type=Path, metavar="FILE", help="save the trace, as NAME.phitrace")
    add(
        "--module", type=Path, metavar="FILE", help="write the derivative for JAX alone, as NAME.py"
    )

    add = command(programs.compare, _compared, _device, _logged, _table, _noise)
    add("program", metavar="PROGRAM", help=_PROGRAM)
    add("--against", type=Path, metavar="LOG", help="exit with 1 if it is slower than in this log")

    command(instruments.profile, _one_program, _device, _table)
    command(instruments.find_nan, _one_program, _device)

    command(programs.tune, _one_program, _search, _device, _logged)

    add = command(sweeps.bench, _device, _logged, _table, _rules, _rivals)
    add(
        "programs",
        nargs="*",
        metavar="PROGRAM",
        help=f"{_PROGRAM}. Default: the gallery's first 20",
    )
    add("--size", help="only this size, such as large")
    add("--paper", action="store_true", help="the paper's 18 configurations, beside its figures")
    add("--config", type=Path, metavar="FILE", help="a Config, as JSON")
    add(
        "--gradbench",
        type=Path,
        metavar="FOLDER",
        help="run the JAX programs of this checkout of GradBench, or those named",
    )
    add("--no-eager", action="store_true", help="skip the slow un-jitted baseline")
    add("--report", type=Path, metavar="FILE", help="write a report: .html, .md or .tex")

    add = command(sweeps.ablate, _argnums, _device, _logged, _table, _rules)
    add("programs", nargs="+", metavar="PROGRAM", help=_PROGRAM)
    add("--size", "--sizes", nargs="+", help=f"{_SIZE}; or several")
    add("--seed", "--seeds", type=int, nargs="+", default=[0], help="of the data (default: 0)")
    add("--passes", nargs="+", metavar="NAME", help="default: each that changes the program")
    add("--config", type=Path, metavar="FILE", help="a Config, as JSON")
    add("--fresh", action="store_true", help="measure again what the log already has")
    add("--report", type=Path, metavar="FILE", help="write a report, with the plot if it is .html")

    add = command(logs.report, _compared, _device, _logged)
    add("program", nargs="?", metavar="PROGRAM", help="measure this now, and not report the log")
    add(
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help=".html, .md or .tex; or .py, for the script that repeats it",
    )
    add("--title")
    _selection(add)

    add = command(logs.log, _table, _selection, _data)
    add("logs", type=Path, nargs="*", metavar="FILE", help=f"default: {DEFAULT_LOG}")
    add("--tag", action="append", default=[], help="only the rows with this tag")
    add("--trials", action="store_true", help="list a search's trials too")
    add("--export", type=Path, metavar="FILE", help="write the rows as .csv or .parquet")
    add("--merge-into", type=Path, metavar="FILE", help="add the logs' rows to this one")

    add = command(logs.history, _table, _selection, _noise)
    add("logs", type=Path, nargs="*", metavar="FILE", help=f"default: {DEFAULT_LOG}")
    add("--tag", action="append", default=[], help="only the rows with this tag")

    add = command(logs.rerun, _device, _table, _rules, _data)
    add("id", metavar="ID", help="the id of a row, or its start, as `workbench log` lists it")
    add("program", nargs="?", metavar="PROGRAM", help="FILE.py:NAME, unless it is the gallery's")
    add("--log", type=Path, default=DEFAULT_LOG, metavar="FILE", help=f"default: {DEFAULT_LOG}")

    add = command(doctor.doctor, _device, _table)
    add(
        "--self-test",
        nargs="*",
        metavar="PROGRAM",
        help="run the gallery, or these of it, with our kernels and without, and check each result",
    )
    add(
        "--members",
        type=int,
        default=1024,
        help="of the self-test's batches; 0 for none (default: 1024)",
    )
    add("--log", type=Path, default=DEFAULT_LOG, metavar="FILE", help=f"default: {DEFAULT_LOG}")
    add("--tag", action="append", default=[], help="a label of the rows; may be repeated")

    add = command(lab.lab)
    add(
        "folder", type=Path, nargs="?", default=Path("workbench-lab"), help="default: workbench-lab"
    )
    add("--copy-only", action="store_true", help="do not start JupyterLab")
    add("--jupyter", nargs=argparse.REMAINDER, default=[], help="pass the rest to JupyterLab")
    return whole


def _argnums(add: Add) -> None:
    text = "the arguments to differentiate (default: 0)"
    add("--argnums", type=int, nargs="+", default=[0], metavar="N", help=text)
    add("--has-aux", action="store_true", help="the function returns its value and more")


def _rules(add: Add) -> None:
    text = "a Python file that adds rules or passes with workbench.extend; may be repeated"
    add("--rules", type=Path, action="append", default=[], metavar="FILE", help=text)


def _one_program(add: Add) -> None:
    add("program", metavar="PROGRAM", help=_PROGRAM)
    add("--size", help=_SIZE)
    add("--config", type=Path, metavar="FILE", help="a Config, as JSON")
    _argnums(add)
    _rules(add)


def _compared(add: Add) -> None:
    add("--size", nargs="+", default=[None], help=f"{_SIZE}; or several")
    several = {"action": "append", "default": []}
    add("--config", type=Path, metavar="FILE", help="a Config, as JSON; may be repeated", **several)
    _rivals(add)
    _argnums(add)
    _rules(add)


def _rivals(add: Add) -> None:
    text = f"{', '.join(rivals.NAMES)}, or FILE.py:NAME for your own; may be repeated"
    add("--rival", action="append", default=[], metavar="NAME", help=text)
    text = "for a built-in rival to compile and finish a call (default: %(default)g)"
    add(
        "--rival-timeout",
        type=_positive(float),
        default=rivals.TIMEOUT_S,
        metavar="SECONDS",
        help=text,
    )


def _noise(add: Add) -> None:
    text = "a time must grow by more than this share to be a regression (default: %(default)g)"
    add("--noise", type=_positive(float), default=NOISE, metavar="SHARE", help=text)


def _device(add: Add) -> None:
    add("--device", help="cpu, gpu or tpu, or one of several, such as gpu:1 (default: JAX's)")


def _logged(add: Add) -> None:
    add("--log", type=Path, default=DEFAULT_LOG, metavar="FILE", help=f"default: {DEFAULT_LOG}")
    add("--no-log", action="store_const", const=None, dest="log", help="log nothing")
    add("--tag", action="append", default=[], help="a label of the rows; may be repeated")
    _data(add)


def _data(add: Add) -> None:
    add("--include-data", action="store_true", help="keep your data in what is written")


def _table(add: Add) -> None:
    add("--format", choices=FORMATS, default="text", help="of the table (default: text)")


def _selection(add: Add) -> None:
    add("--only", metavar="NAME", help="only the log's rows of this program")
    add("--last", type=_positive(int), metavar="N", help="only the log's last N runs")


def _search(add: Add) -> None:
    add("--as-is", action="store_true", help="tune the function itself, not its gradient")
    add("--budget", type=_positive(float), default=60, metavar="SECONDS", help="default: 60")
    add("--strategy", choices=STRATEGIES, default=DEFAULT_STRATEGY, help="default: %(default)s")
    add("--learn-from", type=Path, metavar="LOG", help="a log for the cost model to learn from")
    add("--schedule", choices=SCHEDULES, default="joint", help="default: joint")
    add("--passes", choices=GROUPS, nargs="+", default=GROUPS, help="search only these")
    add("--fast-math", action="store_true", help="let LLVM reorder arithmetic")
    add("--seed", type=int, default=0)
    add("--output", type=Path, metavar="FILE", help="write the tuned Config here")
    add("--store", type=Path, metavar="FILE", help="start from, and add to, these stored choices")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number
