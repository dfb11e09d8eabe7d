"""A run: the rows that one comparison or one search adds to the log."""

import ast
import hashlib
import inspect
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from workbench.api.calls import unbound
from workbench.api.models import posterior_of
from workbench.api.subject import Executable, Subject
from workbench.compiler.frontend.python.source import definition_of
from workbench.compiler.rewrite import GROUPS
from workbench.config import Config, decision_named
from workbench.diagnostics.agreement import as_numbers
from workbench.diagnostics.roofline.columns import limit_columns
from workbench.diagnostics.tables import Row
from workbench.diagnostics.timing import paired_ratio
from workbench.diagnostics.trace.details import swell_of
from workbench.diagnostics.trace.document import Trace, trace_of
from workbench.experiments import machine
from workbench.experiments.log import Writer
from workbench.experiments.recipe import recipe
from workbench.experiments.redaction import withholding
from workbench.formats.trace import packed
from workbench.gallery import EXAMPLES

#: A tag, several, or a mapping, each of whose items becomes "key=value".
Tags = str | Iterable[str] | Mapping[str, Any] | None

#: A rival whose call takes more seconds than this is timed alone, and has no interval.
SLOWEST_IN_TURNS = 2.0
_ALONE = "It is too slow to take turns with the others, so its speedup has no interval."

_labels: ContextVar[Row | None] = ContextVar("labels", default=None)


@contextmanager
def labelled(**given: Any) -> Iterator[None]:
    """Within this, every row has these columns: what a command or a widget knows of its caller."""
    token = _labels.set(labels() | given)
    try:
        yield
    finally:
        _labels.reset(token)


def labels() -> Row:
    return _labels.get() or {}


def tags_of(tags: Tags) -> tuple[str, ...]:
    if isinstance(tags, Mapping):
        return tuple(f"{key}={value}" for key, value in tags.items())
    if not isinstance(tags, Iterable | None):
        raise TypeError(f"tags must be a string, several strings or a mapping, not {tags!r}")
    return (tags,) if isinstance(tags, str) else tuple(map(str, tags or ()))


def data_digest(subject: Subject, trace: Trace) -> str:
    """Of the numbers in its arguments and in the arrays that it closes over, and of its code."""
    digest = hashlib.blake2b(repr([trace["code"], trace["scheduled_code"]]).encode(), digest_size=8)
    for x in as_numbers([subject.staged[0], subject.traced.jaxpr.consts]):
        digest.update(x.tobytes())
    return digest.hexdigest()


def new_row() -> Row:
    now = pd.Timestamp.now("UTC").floor("us")
    return {"id": uuid.uuid4().hex[:16], "measured_at": now, "samples": np.zeros(0)}


class Variant(NamedTuple):
    """One way to compute the result. It has a config if the workbench compiled it."""

    executable: Executable
    config: Config | None = None
    error: float | None = None
    status: str = "ok"
    message: str = ""
    #: If XLA does not run it, how far a call makes its process grow.
    peak_bytes: int | None = None
    #: If it is too slow to take turns with the others, the seconds of the calls that were made.
    samples: Sequence[float] = ()


class Run:
    def __init__(
        self,
        subject: Subject,
        writer: Writer,
        others: Mapping[str, Any] = {},
        *,
        include_data: bool = False,
        **shared: Any,
    ) -> None:
        """The `others` are further arguments of the call, such as its rivals."""
        self._others, self._include_data = others, include_data
        self.rows: list[Row] = []
        self._subject, self._writer = subject, writer
        self._shared = {
            "run": uuid.uuid4().hex[:16],
            **described(subject),
            **machine.described(subject.spread),
            **labels(),
            **{name: value for name, value in shared.items() if value is not None},
        }

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        subject, is_known = self._subject, self._shared.get("target") in EXAMPLES
        f = partial(subject.f, **subject.kwargs) if subject.kwargs else subject.f
        own = {} if is_known else {"f": f, "args": subject.args}
        if posterior := posterior_of(subject.f):
            own = {"f": posterior.model, "args": ()}
        return recipe(own | {key: x for key, x in self._others.items() if x})

    def add(self, *rows: Mapping[str, Any]) -> None:
        whole = [new_row() | self._shared | dict(row) for row in rows]
        whole = whole if self._include_data else list(map(withholding, whole))
        self.rows += whole
        self._writer.append(whole)

    def comparison(self, name: str, variant: Variant, times: Mapping[str, np.ndarray]) -> Row:
        """The row of a variant. The first of `times` is the baseline's."""
        baseline, executable = next(iter(times)), variant.executable
        if variant.samples:
            samples, took = np.array(variant.samples), min(variant.samples)
            speedup, low, high = float(np.median(times[baseline])) / took, None, None
        else:
            samples, took = times[name], float(np.median(times[name]))
            speedup, low, high = paired_ratio(times[baseline], samples)
        row = {
            "kind": "comparison",
            "variant": name,
            "baseline": baseline,
            "time_s": took,
            "samples": samples,
            "speedup": speedup,
            "speedup_low": low,
            "speedup_high": high,
            "compile_s": executable.compile_s,
            "temp_bytes": executable.temp_bytes if executable.compiled else variant.peak_bytes,
            "error": variant.error,
            "status": variant.status,
            "message": f"{variant.message} {_ALONE * bool(variant.samples)}".strip(),
            **limit_columns(executable, took),
        }
        if compilation := executable.compilation:
            trace = trace_of(compilation, is_gradient=self._subject.argnums is not None)
            trace["call"] = dict(self._recipe)
            if self._shared.get("origin") == "ablate":
                trace["call"]["data"] = data_digest(self._subject, trace)
            row |= swell_of(compilation.record.segments) | {"trace": packed(trace)}
        return row | (config_columns(variant.config) if variant.config else {})


def config_columns(config: Config) -> Row:
    """The config whole, and the decisions of each of the tuner's passes as text."""
    groups: dict[str, list[str]] = {group: [] for group in GROUPS}
    for key, choice in sorted(config.decisions.items()):
        groups[decision_named(key).group].append(f"{key}={choice}")
    return {
        "config": json.dumps(json.loads(config.to_json())),
        "phi_calculus": config.phi_calculus,
        "segment_limit": int(config.segment_limit),
        **{group: ", ".join(settings) for group, settings in groups.items()},
    }


def _digest(subject: Subject) -> str:
    """Of the function's own source and its kinds of arithmetic, so it is the same at any size."""
    f = posterior.model if (posterior := posterior_of(subject.f)) else subject.f
    code = getattr(inspect.unwrap(unbound(f)), "__code__", None)
    node = code and definition_of(code)
    texts = [node and ast.unparse(node), subject.is_traceable and subject.traced.outline_digest]
    return hashlib.blake2b(repr(texts).encode(), digest_size=8).hexdigest()


def described(subject: Subject) -> Row:
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(subject.choices[0])]
    return {
        "program": subject.name,
        "fingerprint": subject.fingerprint() if subject.is_traceable else None,
        "digest": _digest(subject),
        "shapes": json.dumps([each.shape for each in types]),
        "dtypes": json.dumps([str(each.dtype) for each in types]),
        "argnums": json.dumps(np.asarray(subject.argnums).tolist()),
        "has_aux": bool(subject.has_aux),
        "x64": bool(jax.enable_x64.value),
        "origin": "compare",
        "tags": (),
    }
