"""The commands that compile a program. Each returns whether all went well."""

import json
from argparse import Namespace

import pandas as pd

from workbench import tuning
from workbench.api.calls import Argnums
from workbench.cli import output
from workbench.cli.targets import UsageError, config_from, target
from workbench.diagnostics import explanation
from workbench.diagnostics.roofline.columns import limit_parts
from workbench.experiments import compare as comparisons
from workbench.experiments import tables
from workbench.experiments.export import as_json
from workbench.experiments.programs import function_in, program_named


def argnums_in(options: Namespace, count: int) -> Argnums:
    numbers: list[int] = options.argnums
    if outside := [k for k in numbers if not -count <= k < count]:
        raise UsageError(f"there is no argument {outside[0]}: the function is given {count}")
    return numbers[0] if len(numbers) == 1 else tuple(numbers)


def explain(options: Namespace) -> bool:
    """Show the IR, the rewrites, the segments and the generated derivative."""
    config = config_from(options.config)
    for path in (options.output, options.module):
        output.check_writable(path)
    with target(options.program, options.size) as (f, args, _):
        argnums = argnums_in(options, len(args))
        found = explanation.explain(
            f,
            *args,
            argnums=argnums,
            has_aux=options.has_aux,
            config=config,
            include_data=options.include_data,
        )
    if options.output is not None:
        with output.writing(options.output):
            found.save(options.output)
    if options.module is not None:
        with output.writing(options.module):
            found.save_module(options.module)
    print(found.to_json() if options.json else found)
    return True


def compared(options: Namespace) -> pd.DataFrame:
    """With configs given, the default is measured beside them."""
    program, found = program_named(options.program), []
    configs = {comparisons.COARSENED: config_from(None)}
    configs |= {str(path): config_from(path) for path in options.config}
    rivals = {spec: function_in(spec) for spec in options.rival}
    for size in options.size:
        with program.at(size) as (f, args, twin):
            rows = comparisons.compare(
                f,
                *args,
                argnums=argnums_in(options, len(args)),
                has_aux=options.has_aux,
                config=configs,
                rivals=rivals,
                baseline=twin,
                log=options.log,
                tags=options.tag,
                progress=output.say,
                include_data=options.include_data,
            )
        found.append(rows)
    return pd.concat(found, ignore_index=True)


def compare(options: Namespace) -> bool:
    """Time the coarsened value and gradient beside JAX's."""
    rows = compared(options)
    output.show(options, rows, tables.comparison(rows))
    return output.all_agree(rows)


def tune(options: Namespace) -> bool:
    """Search for the quickest way to compile the value and gradient."""
    config = config_from(options.config)
    output.check_writable(options.output)
    names = ("strategy", "schedule", "passes", "fast_math", "seed", "log", "store", "has_aux")
    chosen = {name: getattr(options, name) for name in (*names, "learn_from", "include_data")}
    with target(options.program, options.size) as (f, args, _):
        chosen["argnums"] = None if options.as_is else argnums_in(options, len(args))
        tuned = tuning.tune(
            f, *args, budget_s=options.budget, config=config, tags=options.tag, **chosen
        )
    if options.json:
        figures = "speedup interval baseline tuning_speedup share_of_peak ended_at_peak".split()
        summary = {x: getattr(tuned, x) for x in figures}
        summary["limit"] = tuned.limit and limit_parts(tuned.limit)
        config_data = json.loads(tuned.config.to_json())
        output.print_json(summary | {"config": config_data, "trials": as_json(tuned.trials)})
    else:
        print(tuned)
    if options.output is not None:
        with output.writing(options.output):
            tuned.config.save(options.output)
    return True
