"""`ablate`: each program is timed with every pass, and without each one that changed it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from workbench import devices
from workbench.api.calls import Argnums, Function, name_of
from workbench.api.models import subject_of
from workbench.api.subject import Subject
from workbench.compiler.passes import order
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.config import Config, check_optional, checked
from workbench.devices import DeviceLike
from workbench.diagnostics.explanation import explained
from workbench.diagnostics.tables import Row, records
from workbench.diagnostics.trace.document import Trace, fired
from workbench.diagnostics.trace.redaction import has_data
from workbench.experiments import machine
from workbench.experiments.ablation import Ablation
from workbench.experiments.columns import frame
from workbench.experiments.compare import Progress, compare
from workbench.experiments.log import DEFAULT_LOG, LogError, load_log
from workbench.experiments.programs import Program, at_sizes, of_function, program_named
from workbench.experiments.runs import Tags, data_digest, described, labelled, labels, tags_of
from workbench.experiments.variants import COARSENED
from workbench.formats.database import FilePath
from workbench.formats.trace import unpacked

Own = tuple[Function, Any]
Programs = str | Iterable[str | Own] | Mapping[str, Own]


def ablate(
    programs: Programs,
    *,
    sizes: Sequence[Any] | None = None,
    seeds: Sequence[int] = (0,),
    passes: Sequence[str] | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
    device: DeviceLike = None,
    log: FilePath | None = DEFAULT_LOG,
    tags: Tags = None,
    resume: bool = True,
    progress: Progress | None = None,
    include_data: bool = False,
) -> Ablation:
    """What each pass is worth: rows of the log, which show as a table of programs and passes.

    Args:
        programs: Names in the gallery, "FILE.py:NAME", or pairs of a function and its arguments;
            or a mapping from a name to such a pair. The arguments are a tuple, or a function that
            returns one, and may take a size and a keyword `seed`.
        sizes: Each program is measured at those that it has.
        seeds: Those of the data. A program that takes none is measured again for each.
        passes: Switch off only these. By default, it is each that changes the program.
        config: The config that they are taken from.
        resume: Take from the log whatever it has of the same code and data, on this machine.
        include_data: Whether the rows keep your data, which by default they leave out.
    """
    base, seeds = checked(config), _listed(seeds)
    wanted = order.current().optional if passes is None else _listed(passes)
    for name in wanted:
        check_optional(name)
    if not (named := _programs(programs)) or not seeds:
        raise ValueError("there is nothing to ablate: give a program and a seed at the least")
    names = {id(program): name for name, program in named}
    sized = at_sizes([program for _, program in named], list(map(str, _listed(sizes))))
    cases = [(program, size, seed) for program, size in sized for seed in seeds]
    earlier, rows = _logged(log) if resume else frame([]), []
    own: dict[str, Any] = {"argnums": argnums, "has_aux": has_aux, "log": log, "tags": tags}
    own["include_data"] = include_data
    for k, (program, size, seed) in enumerate(cases, 1):
        title = {"program": name} if (name := names[id(program)]) else {}
        with devices.using(device), program.at(size, seed) as (f, args, twin):
            subject = subject_of(f, args, {}, argnums, has_aux)
            trace = explained(subject, base, include_data=True).trace
            configs = {COARSENED: base} | {
                f"without {name}": base.with_decision(USE_PASS.name, False, name)
                for name in fired(trace)
                if name in wanted
            }
            with labelled(origin="ablate", **title):
                found = _same_run(earlier, subject, tags, configs, trace, include_data)
                if progress is not None:
                    step = f"{k} of {len(cases)}: {name or subject.name} {size or ''}".rstrip()
                    step += f", seed {seed}" * (len(seeds) > 1)
                    progress(step + ", from the log" * bool(found))
                rows += found or records(compare(f, *args, config=configs, baseline=twin, **own))
        # Each executable keeps memory mapped, and a process may have only so many maps.
        jax.clear_caches()
    return Ablation(frame(rows))


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int) else list(dict.fromkeys(given or ()))


def _programs(given: Programs) -> list[tuple[str | None, Program]]:
    """Each with the name that it is to have, if that is not its function's."""

    def program(each: Any) -> Program:
        if isinstance(each, str):
            return program_named(each)
        if not (isinstance(each, tuple | list) and len(each) == 2 and callable(each[0])):
            raise TypeError(
                "a program is a name in the gallery, 'FILE.py:NAME', or a pair such as "
                f"(f, (x, y)), and not {type(each).__name__}"
            )
        holder = f"what is given with {name_of(each[0])}"
        return of_function(each[0], each[1], holder, None, x64=jax.enable_x64.value)

    if isinstance(given, Mapping):
        return [(str(name), program(each)) for name, each in given.items()]
    is_one = not isinstance(given, list | tuple | set) and not hasattr(given, "__next__")
    is_pair = isinstance(given, tuple) and bool(given) and callable(given[0])
    return [(None, program(each)) for each in ([given] if is_one or is_pair else given)]


def _logged(log: FilePath | None) -> pd.DataFrame:
    """If the log cannot be read, writing to it will say so."""
    try:
        rows = load_log(log) if log is not None and Path(log).exists() else frame([])
    except LogError:
        rows = frame([])
    return rows[rows.origin == "ablate"]


def _same_run(
    earlier: pd.DataFrame,
    subject: Subject,
    tags: Tags,
    configs: Mapping[str, Config],
    trace: Trace,
    include_data: bool,
) -> list[Row]:
    """The last run of these configs on these data. A rule that was edited gives other code."""
    shared = (
        described(subject) | machine.described(subject.spread) | labels() | {"tags": tags_of(tags)}
    )
    shared.pop("command", None)
    settings = [json.loads(config.to_json()) for config in configs.values()]
    runs = earlier[earlier.program == shared["program"]].groupby("run", sort=False)
    for _, own in reversed(list(runs)):
        ours = [row for row in records(own) if row["config"]]
        is_same = ours and all(ours[0][key] == x for key, x in shared.items())
        if is_same and [json.loads(row["config"]) for row in ours] == settings:
            logged = unpacked(ours[0]["trace"]) if ours[0]["trace"] else {}
            is_same = logged.get("call", {}).get("data") == data_digest(subject, trace)
            if is_same and has_data(logged) == include_data:
                return records(own)
    return []
