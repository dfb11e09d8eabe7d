"""The commands that measure several programs. Each returns whether all went well."""

from argparse import Namespace
from collections.abc import Iterator

import pandas as pd

from workbench.cli import output
from workbench.cli.targets import UsageError, config_from, rivals_from
from workbench.config import check_optional
from workbench.diagnostics.tables import inert
from workbench.experiments import ablate as ablations
from workbench.experiments import ablation, gradbench, paper, tables
from workbench.experiments import bench as benchmarks
from workbench.experiments.programs import Program, program_named
from workbench.gallery import BENCHMARKS


def bench(options: Namespace) -> bool:
    """Time programs beside JAX, with and without the rewrites of loops and branches."""
    cases = _from_gradbench(options) if options.gradbench else _cases(options)
    config, found = config_from(options.config), []
    if options.report is not None:
        output.check_report(options.report)
    own = {"eager": not options.no_eager, "log": options.log, "tags": options.tag}
    own |= {"include_data": options.include_data, **rivals_from(options)}
    for program, size in cases:
        found.append(benchmarks.benchmark(program, size, config, **own))
    if not found:
        raise UsageError("none of these programs calls jax.grad")
    rows = pd.concat(found, ignore_index=True)
    beside = [paper.beside_the_paper(rows)] * options.paper
    beside += [tables.beside_rivals(rows)] * bool(options.rival)
    output.show(options, rows, benchmarks.summary(rows), *beside)
    if options.report is not None:
        title = "The phi-workbench benchmark"
        output.write_report(rows, options.report, title, include_data=options.include_data)
    return output.all_agree(rows)


def _cases(options: Namespace) -> Iterator[tuple[Program, str | None]]:
    cases = [
        (program, size)
        for program in map(program_named, options.programs or BENCHMARKS)
        for size in _sizes(program, options.size)
        if not options.paper or (program.spec, size) in paper.SPEEDUPS
    ]
    if not cases:
        wanted = "is in the paper" if options.paper else f"has the size {options.size!r}"
        raise UsageError(f"none of these programs {wanted}")
    for k, (program, size) in enumerate(cases, 1):
        output.say(f"{k} of {len(cases)}: {program.spec} {size or ''}".rstrip())
        yield program, size


def _from_gradbench(options: Namespace) -> Iterator[tuple[Program, str | None]]:
    names = gradbench.names_in(options.gradbench, options.programs)
    if options.paper or (options.size and len(names) > 1):
        raise UsageError("with --gradbench there is no --paper, and --size needs one PROGRAM")
    for name in names:
        for program, size in gradbench.cases(options.gradbench, name, options.size):
            output.say(f"{name} {size}")
            yield program, size


def _sizes(program: Program, wanted: str | None) -> list[str | None]:
    if program.sizes:
        return [size for size in program.sizes if wanted in (None, size)]
    return [wanted if program.sizes is None else None]


def ablate(options: Namespace) -> bool:
    """Switch off each pass that changes a program, and say what it is worth."""
    if options.report is not None:
        output.check_report(options.report)
    # A program's file may add the passes that the config and --passes name.
    for spec in options.programs:
        program_named(spec)
    try:
        for name in options.passes or ():
            check_optional(name)
    except ValueError as error:
        raise UsageError(str(error)) from None
    rows = ablations.ablate(
        options.programs,
        sizes=options.size,
        seeds=options.seed,
        passes=options.passes,
        argnums=options.argnums[0] if len(options.argnums) == 1 else tuple(options.argnums),
        has_aux=options.has_aux,
        config=config_from(options.config),
        log=options.log,
        tags=options.tag,
        resume=not options.fresh,
        progress=output.say,
        include_data=options.include_data,
    )
    if options.format == "csv" and not options.json:
        print(inert(rows.worths).to_csv(index=False, lineterminator="\n"), end="")
    else:
        output.show(options, rows, ablation.table_of(rows))
    if options.report is not None:
        title = "What each pass is worth"
        output.write_report(rows, options.report, title, include_data=options.include_data)
    return output.all_agree(rows)
