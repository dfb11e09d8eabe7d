"""The `workbench` command."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jax

from workbench.cli import tables
from workbench.cli.targets import UsageError, config_from, example_named, target
from workbench.experiments.bench import benchmark
from workbench.experiments.compare import compare
from workbench.frontend.python import ConversionError
from workbench.gallery import EXAMPLES
from workbench.pipeline.explanation import explain

_PROGRAM_HELP = (
    f"a gallery program ({', '.join(EXAMPLES)}), or FILE.py:NAME for a function of your own. "
    "The file supplies its arguments as NAME_args or example_args"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except UsageError as error:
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
        prog="workbench", description="Coarsen a JAX gradient, show how, and time it."
    )
    parser.add_argument("--version", action="version", version=version("phi-workbench"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run in (("explain", _explain), ("compare", _compare), ("bench", _bench)):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("--config", type=Path, metavar="FILE", help="a Config, as JSON")
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
        if run is _bench:
            command.add_argument(
                "programs",
                nargs="*",
                metavar="PROGRAM",
                help="gallery programs (default: all but those in plain Python)",
            )
            command.add_argument("--size", help="only this size, such as large")
            command.add_argument(
                "--no-eager", action="store_true", help="skip the slow un-jitted baseline"
            )
        else:
            command.add_argument("program", metavar="PROGRAM", help=_PROGRAM_HELP)
            command.add_argument("--size", help="a size of the gallery program (default: large)")
            command.add_argument(
                "--argnums",
                type=int,
                nargs="+",
                default=[0],
                metavar="N",
                help="the arguments to differentiate (default: 0)",
            )
    return parser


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
