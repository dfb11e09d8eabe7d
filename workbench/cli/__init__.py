"""The `workbench` command."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from workbench.cli import tables
from workbench.cli.targets import UsageError, config_from, example_named, target
from workbench.experiments.bench import benchmark
from workbench.experiments.compare import compare
from workbench.frontend.python import ConversionError
from workbench.gallery import EXAMPLES
from workbench.passes import GROUPS
from workbench.pipeline.config import ConfigMismatch
from workbench.pipeline.explanation import explain
from workbench.tuning import tune
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.store import StoreError
from workbench.tuning.strategies import STRATEGIES

_PROGRAM_HELP = (
    f"a gallery program ({', '.join(EXAMPLES)}), or FILE.py:NAME for a function of your own. "
    "The file supplies its arguments as NAME_args or example_args"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except (UsageError, ConfigMismatch, StoreError) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 2
    except ConversionError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        sys.stdout = None  # The reader has gone, and Python must not try to flush to it at exit.
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench", description="Coarsen a JAX gradient, show how, time it, and tune it."
    )
    parser.add_argument("--version", action="version", version=version("phi-workbench"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        own = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        own.add_argument("--config", type=Path, metavar="FILE", help="a Config, as JSON")
        own.add_argument("--json", action="store_true", help="print JSON instead of text")
        return own.add_argument

    for name, run in (("explain", _explain), ("compare", _compare), ("tune", _tune)):
        add = command(name, run)
        add("program", metavar="PROGRAM", help=_PROGRAM_HELP)
        add("--size", help="a size of the gallery program (default: large)")
        add(
            "--argnums",
            type=int,
            nargs="+",
            default=[0],
            metavar="N",
            help="the arguments to differentiate (default: 0)",
        )
    add("--as-is", action="store_true", help="tune the function itself, not its gradient")
    add("--budget", type=_seconds, default=60, metavar="SECONDS", help="default: 60")
    add("--strategy", choices=STRATEGIES, default="evolutionary", help="default: evolutionary")
    add("--schedule", choices=SCHEDULES, default="joint", help="default: joint")
    add("--passes", choices=GROUPS, nargs="+", default=GROUPS, help="search only these")
    add("--fast-math", action="store_true", help="let LLVM reorder arithmetic")
    add("--seed", type=int, default=0)
    add("--output", type=Path, metavar="FILE", help="write the tuned Config here")
    add("--log", type=Path, metavar="FILE", help="append each trial to this SQLite file")
    add("--store", type=Path, metavar="FILE", help="start from, and add to, these stored choices")

    add = command("bench", _bench)
    add(
        "programs",
        nargs="*",
        metavar="PROGRAM",
        help="gallery programs (default: all but those in plain Python)",
    )
    add("--size", help="only this size, such as large")
    add("--no-eager", action="store_true", help="skip the slow un-jitted baseline")
    return parser


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def _argnums(options: argparse.Namespace, count: int) -> int | tuple[int, ...]:
    numbers: list[int] = options.argnums
    if outside := [k for k in numbers if not -count <= k < count]:
        raise UsageError(f"there is no argument {outside[0]}: the function is given {count}")
    return numbers[0] if len(numbers) == 1 else tuple(numbers)


def _explain(options: argparse.Namespace) -> None:
    """Show the IR, the rewrites, the segments and the generated derivative."""
    config = config_from(options.config)
    with target(options.program, options.size) as (f, args, _):
        explanation = explain(f, *args, argnums=_argnums(options, len(args)), config=config)
    print(explanation.to_json() if options.json else explanation)


def _compare(options: argparse.Namespace) -> None:
    """Time the coarsened value and gradient beside JAX's."""
    config = config_from(options.config)
    with target(options.program, options.size) as (f, args, twin):
        argnums = _argnums(options, len(args))
        table = compare(f, *args, argnums=argnums, config=config, baseline=twin)
    print(
        json.dumps(table.to_dict("records"), indent=1) if options.json else tables.comparison(table)
    )


def _tune(options: argparse.Namespace) -> None:
    """Search for the quickest way to compile the value and gradient."""
    config, output = config_from(options.config), options.output
    if output is not None and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise UsageError(f"cannot write {output}: name a file in a folder that exists")
    names = ("strategy", "schedule", "passes", "fast_math", "seed", "log", "store")
    with target(options.program, options.size) as (f, args, _):
        argnums = None if options.as_is else _argnums(options, len(args))
        chosen = {name: getattr(options, name) for name in names}
        tuned = tune(f, *args, argnums=argnums, budget_s=options.budget, config=config, **chosen)
    summary = {
        "speedup": tuned.speedup,
        "interval": tuned.interval,
        "baseline": tuned.baseline,
        "tuning_speedup": tuned.tuning_speedup,
        "config": json.loads(tuned.config.to_json()),
        "trials": json.loads(tuned.trials.to_json(orient="records")),
    }
    print(json.dumps(summary, indent=1) if options.json else tuned)
    if output is not None:
        output.write_text(tuned.config.to_json() + "\n", "utf-8")


def _bench(options: argparse.Namespace) -> None:
    """Time the gallery, with and without phi-calculus."""
    config = config_from(options.config)
    in_jax = [name for name, example in EXAMPLES.items() if example.twin is None]
    examples = list(map(example_named, options.programs or in_jax))
    cases = [
        (each, size) for each in examples for size in each.sizes if options.size in (None, size)
    ]
    if not cases:
        raise UsageError(f"none of these programs has the size {options.size!r}")
    progress = sys.stderr if options.json else sys.stdout
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, float64", file=progress)
    print(tables.BENCH_HEADER, file=progress, flush=True)
    rows = []
    for example, size in cases:
        rows.append(benchmark(example, size, config, eager=not options.no_eager))
        print(tables.bench_row(rows[-1]), file=progress, flush=True)
    for label, large in (("large", True), ("other", False)):
        if chosen := [row for row in rows if (row["size"] == "large") == large]:
            without, with_phi = (
                statistics.geometric_mean(row[key] for row in chosen)
                for key in ("without_phi", "with_phi")
            )
            print(
                f"geometric mean of {len(chosen)} {label}: {tables.times(without)} without "
                f"phi-calculus, {tables.times(with_phi)} with it",
                file=progress,
            )
    if options.json:
        print(json.dumps(rows, indent=1))
