"""`profile`: the measured time of each source line, in our gradient and in JAX's."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from workbench.api.calls import Argnums, Function
from workbench.api.data import config_for
from workbench.api.models import posterior_of, subject_of
from workbench.api.subject import Executable, Subject
from workbench.compiler.cost import target
from workbench.compiler.ir.nodes import Source
from workbench.compiler.pipeline.compilation import Compilation
from workbench.config import Config, checked
from workbench.diagnostics.agreement import bad_phase
from workbench.diagnostics.profile.labels import Labels
from workbench.diagnostics.profile.shares import Sample, Shares
from workbench.diagnostics.profile.tapes import tape_bytes
from workbench.diagnostics.roofline.columns import limit_columns, limit_in, limit_in_words
from workbench.diagnostics.tables import Row
from workbench.diagnostics.timing import Ratio, interleaved, paired_ratio, seconds
from workbench.diagnostics.trace.views import escaped

_TIMING_SECONDS = 1.5
#: What has this share of a kernel's estimated work is taken to have its time.
_NEARLY_ALL = 0.98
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
        took = sum(x.seconds for x in samples)
        return {
            "seconds": took,
            "share": took / self.seconds,
            "forward_s": sum(x.seconds for x in samples if x.is_forward),
            "backward_s": sum(x.seconds for x in samples if not x.is_forward),
            "is_estimate": sum(x.seconds for x in samples if x.is_estimate) > took / 2,
            "tape_bytes": tape,
        }

    def bounds(self, samples: list[Sample]) -> tuple[float, float]:
        """The least and the most of the time that these can have, with no help from estimates."""
        whole, own = defaultdict[str, float](float), defaultdict[str, float](float)
        for totals, xs in ((whole, self.samples), (own, samples)):
            for x in xs:
                totals[x.group] += x.seconds / self.seconds
        least = sum(share for group, share in own.items() if share >= _NEARLY_ALL * whole[group])
        return least, sum(whole[group] for group in own)


class Lines(pd.DataFrame):
    """A profile's rows, which show with the limit. What is made from them is a plain DataFrame."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{limit_sentence(self.attrs)}".rstrip()

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and f"{table}<p>{escaped(limit_sentence(self.attrs))}</p>"


def limit_sentence(columns: Row) -> str:
    """It is empty if there is no limit."""
    share = columns.get("share_of_limit")
    return "" if share is None else limit_in_words("The gradient", limit_in(columns), share)


@dataclass(frozen=True)
class Profile:
    ours: Timed
    executable: Executable
    #: These are None if JAX's gradient was not compiled, and then `why_alone` says why.
    theirs: Timed | None
    speedup: Ratio | None
    why_alone: str
    #: Whether every result that was timed is.
    is_finite: bool
    #: JAX's gradient, in the form in which its limit can be found.
    by_jax: Executable | None = None
    #: For a NumPyro model, the sample sites that each line is for.
    sites: dict[Source, str] | None = None

    @property
    def compilation(self) -> Compilation | None:
        return self.executable.compilation

    @property
    def limit(self) -> Row:
        """As the log's columns."""
        return limit_columns(self.executable, self.ours.seconds)

    def by_site(self) -> dict[str, float]:
        """The share of our time that each has, the largest first."""
        shares = defaultdict[str, float](float)
        for source, row in self.ours.by_line().items():
            if name := (self.sites or {}).get(source):
                shares[name] += row["share"]
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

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
            | {"text": linecache.getline(*source).strip(), "site": (self.sites or {}).get(source)}
            for source in sorted({source for own in lines.values() for source in own})
        ]
        types = _COLUMNS | {f"jax_{name}": dtype for name, dtype in _COLUMNS.items()}
        types = {"file": "string", "line": "int64", **types, "text": "string"}
        types = types if self.sites is None else {"site": "string", **types}
        table = pd.DataFrame(rows, columns=list(types)).astype(types)
        return table.sort_values(["seconds", "jax_seconds"], ascending=False, ignore_index=True)


def profile(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
    **keywords: Any,
) -> pd.DataFrame:
    """Where the time of `value_and_grad(f)` goes: a row for each source line, the slowest first.

    `seconds` is a line's own time in one call, without that of the lines that it calls, and is the
    sum of `forward_s` and `backward_s`. Where lines share a kernel, as in a loop that XLA compiles
    whole, the kernel is timed and `is_estimate` marks their shares of it. `tape_bytes` is what the
    loop on a line keeps for the backward pass. The columns `jax_...` have the same for JAX's own.

    A NumPyro model takes its own arguments and `keywords`. The column `site` then names the sample
    site that a line states, or the sites whose densities need its work.

    The table's `attrs` have this machine's limit for the gradient, under the names of the log's
    columns: `limit_s`, `limited_by`, `share_of_limit` and the rest.
    """
    subject = subject_of(f, args, keywords, argnums, has_aux)
    found = Profiler(subject)(checked(config_for(f, config)))
    lines = Lines(found.frame())
    lines.attrs = found.limit
    return lines


class _TooLarge(Exception):
    pass


class _Labelled(NamedTuple):
    executable: Executable
    labels: Labels


class Profiler:
    """It compiles JAX's gradient once, for any number of configs."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._theirs: _Labelled | None = None

    def __call__(
        self, config: Config, most_equations: int | None = None, warn: Callable[[str], Any] = str
    ) -> Profile:
        """`warn` is told whose result is not finite, as soon as that is known."""
        subject, labels, why_alone = self._subject, Labels(), "JAX cannot jit it"
        if not subject.is_traceable:
            subject.function(config)(*subject.args)
            raise ValueError(f"{subject.name} cannot be traced, so it has no kernels to profile")
        ours = _Labelled(replace(subject, edit=labels).compiled(config), labels)
        if not (is_finite := self._is_finite(ours)):
            warn("The result")
        try:
            self._theirs = self._theirs or self._by_jax(most_equations)
        except _TooLarge:
            why_alone = "JAX would take long to compile it, so only Measure compares the two"
        built = {"ours": ours} | ({"theirs": self._theirs} if self._theirs else {})
        calls = {name: x.executable.call for name, x in built.items()}
        if self._theirs and not self._is_finite(self._theirs) and is_finite:
            is_finite = False
            warn("JAX's result")
        result = ours.executable.call()
        times = {name: np.array([seconds(call)]) for name, call in calls.items()}
        if sum(x[0] for x in times.values()) < _TIMING_SECONDS:
            times = interleaved(calls, budget_s=_TIMING_SECONDS)
        values = len(jax.tree.leaves(result if subject.argnums is None else result[0]))
        timed = {
            name: _timed(x, float(np.median(times[name])), values) for name, x in built.items()
        }
        return Profile(
            timed["ours"],
            ours.executable._replace(jaxpr=labels.jaxpr),
            timed.get("theirs"),
            paired_ratio(times["theirs"], times["ours"]) if self._theirs else None,
            why_alone,
            is_finite,
            self._theirs and self._with_program(self._theirs, ours.executable),
            self._sites,
        )

    def _is_finite(self, built: _Labelled) -> bool:
        result, pure = built.executable.call(), self._subject.pure
        return pure.argnums is None or not bad_phase(result, pure.has_aux)

    @staticmethod
    def _with_program(theirs: _Labelled, ours: Executable) -> Executable:
        return ours._replace(call=theirs.executable.call, jaxpr=theirs.labels.jaxpr)

    @cached_property
    def _sites(self) -> dict[Source, str] | None:
        posterior = posterior_of(self._subject.f)
        return posterior.sites_by_line(*self._subject.args) if posterior else None

    def _by_jax(self, most_equations: int | None) -> _Labelled | None:
        subject, labels = self._subject, Labels()

        def edit(jaxpr: Any) -> Any:
            labelled = labels(jaxpr)
            if most_equations is not None and labels.count > most_equations:
                raise _TooLarge
            return labelled

        executable = replace(subject, edit=edit).jitted(subject.by_jax(subject.pure.f))
        return _Labelled(executable, labels) if executable else None


def _timed(built: _Labelled, took: float, values: int) -> Timed:
    executable, labels = built
    shares = Shares(executable.compiled.as_text(), labels, target.current(), values)
    samples = shares.measured(executable.call, took)
    return Timed(took, samples, tape_bytes(labels.jaxpr, values, target.current().lowering))
