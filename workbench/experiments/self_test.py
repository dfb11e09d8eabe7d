"""A first run on a device: the gallery with our kernels and without, each result checked.

It runs in a process of its own, since a fault on a card spoils every later call in that process.
"""

import math
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from workbench import devices
from workbench.api.subject import Subject
from workbench.compiler.passes.lowering.options.registers import UNROLL
from workbench.config import Config
from workbench.diagnostics.tables import Row, Table, duration, records, times
from workbench.experiments import machine
from workbench.experiments.compare import compare
from workbench.experiments.log import Writer
from workbench.experiments.processes import Failed, Process, serve
from workbench.experiments.runs import described, labelled, labels, new_row
from workbench.formats.trace import unpacked
from workbench.gallery import EXAMPLES

WITHOUT, WITH = "without kernels", "with kernels"
ORIGIN = "self-test"
_TIMEOUT_S = 900


class Check(NamedTuple):
    program: str
    size: str
    #: The program runs for so many values of its first argument at once, or with 0 as it is.
    members: int = 0

    @property
    def label(self) -> str:
        return f"{self.size}, in a batch of {self.members}" if self.members else self.size


def checks(programs: Iterable[str], members: int) -> list[Check]:
    """Each at its first size: as it is, and as a batch, which is what a GPU's kernels are for."""
    sizes = {name: next(iter(EXAMPLES[name].sizes)) for name in programs}
    return [Check(name, size, n) for name, size in sizes.items() for n in sorted({0, members})]


def as_batch(check: Check) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The sum over members whose first arguments differ by up to a hundredth."""
    example, rng = EXAMPLES[check.program], np.random.default_rng(0)
    one, (first, *rest) = example.baseline(check.size), example.at(check.size)[1]

    def total(firsts: Any, *rest: Any) -> Any:
        return jnp.sum(jax.vmap(lambda own: one(own, *rest))(firsts))

    def varied(x: jax.Array) -> jax.Array:
        return x * jnp.asarray(rng.uniform(0.99, 1, (check.members, *[1] * x.ndim)), x.dtype)

    total.__name__ = f"{check.program}_batch"
    return total, (jax.tree.map(varied, first), *rest)


def _described(f: Callable[..., Any], args: tuple[Any, ...], _: Check) -> Row:
    return described(Subject(f, args, 0)) | machine.described() | labels()


def _measured(f: Callable[..., Any], args: tuple[Any, ...], check: Check) -> list[Row]:
    configs = {x: Config(strict=True, decisions={"kernel": x == WITH}) for x in (WITHOUT, WITH)}
    example = EXAMPLES[check.program]
    twin = example.baseline(check.size) if example.twin and not check.members else None
    with warnings.catch_warnings():
        # A row that is not "ok" has the same message.
        warnings.simplefilter("ignore", RuntimeWarning)
        return records(compare(f, *args, config=configs, baseline=twin, log=None))


def _answer(device: str | None, given: Row, request: tuple[Check, bool]) -> Any:
    """A check's rows, or only the columns that they share. It is in float64, but on a TPU."""
    check, is_run = request
    own = {"size": check.label} | ({} if check.members else {"target": check.program, "seed": 0})
    try:
        with (
            devices.using(device),
            labelled(**given, **own),
            jax.enable_x64(devices.backend() != "tpu"),
        ):
            f, args = as_batch(check) if check.members else EXAMPLES[check.program].at(check.size)
            return (_measured if is_run else _described)(f, args, check)
    except devices.DeviceError as error:
        return error
    except Exception as error:
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    finally:
        jax.clear_caches()


def self_test(
    wanted: Iterable[Check], device: str | None, writer: Writer, tags: tuple[str, ...]
) -> Iterator[list[Row]]:
    """The rows of each check, once they are logged. One that fails as a whole has a single row.

    It raises DeviceError if the device cannot even be given a program's arguments.
    """
    process = None
    try:
        for check in wanted:
            try:
                if process is None:
                    process = Process(__name__)
                    _ask(process, (device, labels() | {"origin": ORIGIN}))
                shared = _ask(process, (check, False))
            except Failed as failure:
                raise devices.DeviceError(
                    f"cannot start {check.program}: {failure.args[1]}"
                ) from None
            try:
                rows = _ask(process, (check, True))
            except Failed as failure:
                rows = [new_row() | shared | _failure(*failure.args)]
            writer.append(rows := [row | {"tags": tags} for row in rows])
            if any(row["status"] != "ok" for row in rows):
                process.end()
                process = None
            yield rows
    finally:
        if process:
            process.end()


def _ask(process: Process, message: Any) -> Any:
    if isinstance(reply := process.ask(message, _TIMEOUT_S, math.inf), str):
        raise Failed("error", reply)
    if isinstance(reply, devices.DeviceError):
        raise reply
    return reply


def _failure(status: str, message: str) -> Row:
    return {
        "run": uuid.uuid4().hex[:16],
        "kind": "comparison",
        "variant": "all",
        "status": status,
        "message": message,
    }


def _has_kernel(trace: str) -> bool:
    """Every kernel that is built has this decision in its schedule."""
    return any(x["name"] == UNROLL.name for x in unpacked(trace)["decisions"])


def summary(rows: pd.DataFrame) -> Table:
    cells, notes = [], []
    for _, run in rows.groupby("run", sort=False):
        first, found = records(run)[0], {row["variant"]: row for row in records(run)}
        failed = [row for row in found.values() if row["status"] != "ok"]
        trace = found.get(WITH, {}).get("trace")
        cells.append(
            [
                first["program"],
                first["size"],
                failed[0]["status"] if failed else "ok",
                "yes" if trace and _has_kernel(trace) else "no",
                duration(first["time_s"]),
                *(times(found.get(name, {}).get("speedup")) for name in (WITHOUT, WITH)),
            ]
        )
        notes += [f"{x['program']}, {x['variant']}: {x['message']}" for x in failed]
    passed = sum(own[2] == "ok" for own in cells)
    kinds = ", ".join(rows.device_kind.dropna().unique()) or "no device"
    notes.append(
        f"{passed} of {len(cells)} agree with JAX on {kinds}. The speedups are over its time."
    )
    header = ["program", "size", "result", "has a kernel", "JAX", WITHOUT, WITH]
    return Table(header, cells, 4, notes)


if __name__ == "__main__":
    serve(lambda first: partial(_answer, *first))
