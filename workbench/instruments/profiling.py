"""`profile`: the measured time of each source line, in our gradient and in JAX's."""

import linecache
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from workbench import devices
from workbench.api.calls import Argnums, Function
from workbench.api.subject import Executable, Subject
from workbench.config import Config, checked
from workbench.cost import target
from workbench.experiments.timing import Ratio, interleaved, paired_ratio
from workbench.instruments.labels import Labels
from workbench.instruments.shares import Sample, Shares
from workbench.instruments.tapes import tape_bytes
from workbench.ir.nodes import Source
from workbench.pipeline.compilation import Compilation

_TIMING_SECONDS = 1.5
_COLUMNS = {
    "seconds": "float64",
    "share": "float64",
    "forward_s": "float64",
    "backward_s": "float64",
    "is_estimate": "boolean",
    "tape_bytes": "Int64",
}


@dataclass(frozen=True)
class Timed:
    """One executable. The `samples` add up to its `seconds`."""

    seconds: float
    samples: list[Sample]
    tapes: Counter[Source]

    def by_line(self) -> dict[Source, dict[str, Any]]:
        groups: dict[Source, list[Sample]] = {source: [] for source in self.tapes}
        for sample in self.samples:
            groups.setdefault(sample.place.source, []).append(sample)
        return {source: self.summed(own, self.tapes[source]) for source, own in groups.items()}

    def summed(self, samples: list[Sample], tape: int) -> dict[str, Any]:
        seconds = sum(x.seconds for x in samples)
        return {
            "seconds": seconds,
            "share": seconds / self.seconds,
            "forward_s": sum(x.seconds for x in samples if x.is_forward),
            "backward_s": sum(x.seconds for x in samples if not x.is_forward),
            "is_estimate": sum(x.seconds for x in samples if x.is_estimate) > seconds / 2,
            "tape_bytes": tape,
        }


@dataclass(frozen=True)
class Profile:
    ours: Timed
    compilation: Compilation | None
    #: These are None if JAX cannot `jit` the gradient.
    theirs: Timed | None
    speedup: Ratio | None

    def frame(self) -> pd.DataFrame:
        sides = {"": self.ours, **({"jax_": self.theirs} if self.theirs else {})}
        lines = {prefix: timed.by_line() for prefix, timed in sides.items()}
        rows = [
            {"file": source.file, "line": source.line}
            | {
                prefix + name: value
                for prefix, timed in sides.items()
                for name, value in (lines[prefix].get(source) or timed.summed([], 0)).items()
            }
            | {"text": linecache.getline(*source).strip()}
            for source in sorted({source for own in lines.values() for source in own})
        ]
        types = _COLUMNS | {f"jax_{name}": dtype for name, dtype in _COLUMNS.items()}
        types = {"file": "string", "line": "int64", **types, "text": "string"}
        table = pd.DataFrame(rows, columns=list(types)).astype(types)
        return table.sort_values(["seconds", "jax_seconds"], ascending=False, ignore_index=True)


def profile(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
) -> pd.DataFrame:
    """Where the time of `value_and_grad(f)` goes: a row for each source line, the slowest first.

    `seconds` is a line's own time in one call, without that of the lines that it calls, and is the
    sum of `forward_s` and `backward_s`. Where lines share a kernel, as in a loop that XLA compiles
    whole, the kernel is timed and `is_estimate` marks their shares of it. `tape_bytes` is what the
    loop on a line keeps for the backward pass. The columns `jax_...` have the same for JAX's own.
    """
    return profiled(Subject(f, args, argnums, has_aux=has_aux), checked(config)).frame()


def profiled(subject: Subject, config: Config) -> Profile:
    if not callable(subject.f):
        raise TypeError(f"Expected a callable value, got {subject.f}")
    if not subject.is_traceable:
        subject.function(config)(*subject.args)
        raise ValueError(f"{subject.name} cannot be traced, so it has no kernels to profile")
    labels = {"ours": Labels(), "theirs": Labels()}
    ours = replace(subject, edit=labels["ours"]).compiled(config)
    built = {"ours": ours}
    if theirs := replace(subject, edit=labels["theirs"]).jitted(subject.by_jax(subject.pure.f)):
        built["theirs"] = theirs
    times = interleaved({name: x.call for name, x in built.items()}, budget_s=_TIMING_SECONDS)
    timed = {
        name: _timed(subject, x, labels[name], float(np.median(times[name])))
        for name, x in built.items()
    }
    speedup = paired_ratio(times["theirs"], times["ours"]) if theirs else None
    return Profile(timed["ours"], ours.compilation, timed.get("theirs"), speedup)


def _timed(subject: Subject, executable: Executable, labels: Labels, seconds: float) -> Timed:
    results = executable.call()
    values = len(jax.tree.leaves(results if subject.argnums is None else results[0]))
    shares = Shares(executable.compiled.as_text(), labels, target.current(), values)
    samples = shares.measured(executable.call, seconds)
    return Timed(seconds, samples, tape_bytes(labels.jaxpr, values, devices.backend()))
