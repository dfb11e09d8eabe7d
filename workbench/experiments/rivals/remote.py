"""A translated rival. Each way runs in its own process, which has a limit on time and memory."""

import importlib
import math
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import psutil

from workbench import devices
from workbench.api.subject import Executable, Subject
from workbench.diagnostics.agreement import as_numbers, excess_error, mended
from workbench.diagnostics.timing import Elsewhere, seconds
from workbench.experiments.processes import Failed, Process
from workbench.experiments.rivals.portable import Portable, Unsupported, portable
from workbench.experiments.rivals.systems import SYSTEMS, System
from workbench.experiments.rivals.ways import Way
from workbench.experiments.runs import SLOWEST_IN_TURNS, Variant

#: Starting Python and importing a system are not held against it.
_START_SECONDS = 300
_TRIAL_SECONDS, _TRIALS = 0.02, 5


class _Candidate(NamedTuple):
    variant: Variant
    is_wrong: bool
    time_s: float
    process: Process


def variant_of(
    name: str, subject: Subject, expected: Any, timeout_s: float, stack: ExitStack
) -> Variant:
    """The quickest of the system's ways that gives the right result."""
    system = SYSTEMS[name]
    if find_spec(system.package) is None:
        raise Failed(
            "error", f"it needs {system.title}, which `pip install {system.package}` adds."
        )
    start, title = time.perf_counter(), f"{system.title} {version(system.package)}"
    try:
        program = portable(subject, system.calls)
    except Unsupported as error:
        raise _explained(Failed("unsupported", str(error)), title, timeout_s) from None
    translating_s, failures = time.perf_counter() - start, []
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    best: _Candidate | None = None
    for way in importlib.import_module(f"{__package__}.{system.module}").ways(program):
        if way.is_fallback and not (best and best.is_wrong):
            continue
        process = Process(f"{__package__}.serve")
        stack.callback(process.end)
        try:
            own = _tried(process, system, program, way, folder, expected, timeout_s)
        except Failed as failure:
            failures.append(failure)
            process.end()
            continue
        best, *others = sorted(filter(None, [best, own]), key=lambda x: (x.is_wrong, x.time_s))
        for other in others:
            other.process.end()
    if best is None:
        raise _explained(failures[0], title, timeout_s)
    executable, words = best.variant.executable, best.variant.message
    place = "" if devices.current().platform == "cpu" else " It ran on the CPU."
    return best.variant._replace(
        executable=executable._replace(compile_s=translating_s + (executable.compile_s or 0)),
        message=f"it is translated for {title}, and runs {words}.{place}",
    )


def _explained(failure: Failed, title: str, timeout_s: float) -> Failed:
    status, cause = failure.args
    message = {
        "unsupported": f"it cannot be translated for {title}, since {cause}.",
        "timeout": f"{title} did not compile it and finish one call within {timeout_s:g} s.",
        "memory": f"{title} needed more than half of the memory that was free.",
    }
    return Failed(status, message.get(status, cause))


def _asked(process: Process, timeout_s: float, *request: Any) -> Any:
    status, reply = process.ask(request, timeout_s, psutil.virtual_memory().available / 2)
    if status != "ok":
        raise Failed(status, reply)
    return reply


def _tried(
    process: Process,
    system: System,
    program: Portable,
    way: Way,
    folder: str,
    expected: Any,
    timeout_s: float,
) -> _Candidate:
    start = system, program, tempfile.mkdtemp(dir=folder)
    if (problem := process.ask(start, _START_SECONDS, math.inf)) is not None:
        raise Failed("error", problem)
    results, words, is_lazy, compile_s, first_s = _asked(process, timeout_s, "build", way.options)
    took, peak_bytes = _asked(process, timeout_s, "second_call")
    want = as_numbers(expected)
    if [x.size for x in results] != [x.size for x in want]:
        raise Failed("unsupported", "not all that is differentiated is an array of real numbers")
    results = [x.reshape(y.shape).astype(y.dtype) for x, y in zip(results, want, strict=True)]
    tree = jax.tree.unflatten(jax.tree.structure(expected), results)
    call = Elsewhere(tree, partial(_asked, process, math.inf, "seconds"))
    samples = [took] if is_lazy else [first_s, took]
    if is_quick := min(samples) < SLOWEST_IN_TURNS:
        repeats = max(1, int(_TRIAL_SECONDS / min(samples)))
        samples = [seconds(call, repeats) for _ in range(_TRIALS if repeats > 1 else 1)]
    compile_s += max(first_s - min(samples), 0) * is_lazy
    variant = Variant(
        Executable(call, compile_s),
        message=words,
        peak_bytes=peak_bytes,
        samples=() if is_quick else samples,
    )
    is_wrong = excess_error(results, mended(want, results))[1] > 1
    return _Candidate(variant, is_wrong, min(samples), process)
