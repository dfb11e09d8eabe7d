"""The commands that compile a program. Each returns whether all went well."""

import json
from argparse import Namespace

import pandas as pd

from workbench import tuning
from workbench.api.calls import Argnums
from workbench.cli import output
from workbench.cli.targets import UsageError, config_from, rivals_from, target
from workbench.diagnostics import explanation
from workbench.diagnostics.roofline.columns import limit_parts
from workbench.diagnostics.tables import as_text
from workbench.experiments import compare as comparisons
from workbench.experiments import history, tables
from workbench.experiments.export import as_json
from workbench.experiments.log import load_log
from workbench.experiments.programs import program_named
from workbench.experiments.variants import COARSENED

#: A time that looks like a regression may be of a busy moment, so it is measured this often.
_MOST_RUNS = 3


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
    configs = {COARSENED: config_from(None)}
    configs |= {str(path): config_from(path) for path in options.config}
    rivals = rivals_from(options)
    for size in options.size:
        with program.at(size) as (f, args, twin):
            rows = comparisons.compare(
                f,
                *args,
                argnums=argnums_in(options, len(args)),
                has_aux=options.has_aux,
                config=configs,
                baseline=twin,
                log=options.log,
                tags=options.tag,
                progress=output.say,
                include_data=options.include_data,
                **rivals,
            )
        found.append(rows)
    return pd.concat(found, ignore_index=True)


def compare(options: Namespace) -> bool:
    """Time the coarsened value and gradient beside JAX's."""
    earlier = None if options.against is None else load_log(options.against)
    rows = compared(options)
    if earlier is None or not output.all_agree(rows):
        output.show(options, rows, tables.comparison(rows))
        return output.all_agree(rows)
    runs, again = [rows], Namespace(**vars(options) | {"rival": []})
    while (found := history.against(earlier, pd.concat(runs), options.noise)) is not None:
        if found.empty or len(runs) == _MOST_RUNS:
            break
        output.say("it looks slower than it was, so it is measured again")
        runs.append(compared(again))
    verdict = [] if found is None else [history.table_of(found, options.noise)]
    output.show(options, rows, tables.comparison(rows), *verdict)
    if found is None:
        raise UsageError(
            f"{options.against} has no measurement of {rows.program.iloc[0]} with these shapes, "
            "types and variants on this kind of device; `workbench log` lists what it has"
        )
    if options.json:
        output.say(as_text(*verdict))
    return bool(found.empty)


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
