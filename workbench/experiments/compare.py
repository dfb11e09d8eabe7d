"""`compare`: the coarsened gradient beside JAX's and beside rivals, timed and checked."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from workbench import devices
from workbench.api.calls import Argnums, Function, name_of, unbound
from workbench.api.data import config_for
from workbench.api.models import is_model, posterior_of, subject_of
from workbench.api.subject import Subject
from workbench.config import Config, checked
from workbench.devices import DeviceLike
from workbench.diagnostics.agreement import as_numbers, bad_phase, excess_error, mended, shapes_of
from workbench.diagnostics.tables import Row
from workbench.diagnostics.timing import interleaved
from workbench.experiments import rivals as others
from workbench.experiments.baseline import by_jax, unjitted
from workbench.experiments.columns import frame
from workbench.experiments.log import DEFAULT_LOG, Writer
from workbench.experiments.options import as_options
from workbench.experiments.processes import Failed
from workbench.experiments.redaction import with_data
from workbench.experiments.rivals.systems import EAGER
from workbench.experiments.runs import Run, Tags, Variant, tags_of
from workbench.experiments.tables import Comparison
from workbench.experiments.variants import AS_IS, BASELINE, COARSENED, OUT_OF_REACH, UNJITTED
from workbench.formats.database import FilePath
from workbench.warning import warn

Configs = Config | Sequence[Config] | Mapping[str, Config] | None
Progress = Callable[[str], None]

_EMPTY_CALL = "an empty call"
#: A time under this many empty calls says more of the call than of the program.
_CALL_COSTS = 2


def compare(
    f: Function,
    *args: Any,
    argnums: Argnums | None = 0,
    has_aux: bool = False,
    config: Configs = None,
    sizes: Mapping[Any, Sequence[Any]] | None = None,
    rivals: others.Rivals = None,
    rival_timeout_s: float = others.TIMEOUT_S,
    baseline: Function | None = None,
    device: DeviceLike = None,
    log: FilePath | None = DEFAULT_LOG,
    tags: Tags = None,
    progress: Progress | None = None,
    include_data: bool = False,
    **keywords: Any,
) -> pd.DataFrame:
    """Time `value_and_grad(f)` beside `jax.jit(jax.value_and_grad(f))`, and check that they agree.

    Returns a row of the log for each variant at each size. Every speedup is over the first variant,
    which is JAX under `jit`, or an operation at a time where JAX cannot `jit` the gradient.

    Args:
        argnums: None compares `f` itself, and not its gradient.
        config: A `Config`, several, or a mapping from a variant's name to its `Config`.
        sizes: From a size's name to the arguments at that size, in place of `args`.
        rivals: Other implementations, in a list or by name. "jax-forward", "pytorch",
            "torch-compile", "casadi" and "jax-eager" are made from `f`. A function of your own that
            returns what `f` does is differentiated by JAX; any other returns value and gradient.
        rival_timeout_s: The time in which a built-in rival must compile and finish a call.
        baseline: A function for JAX to differentiate in place of `f`.
        device: "cpu", "gpu" or "tpu". By default, JAX's.
        log: The log that the rows are added to, or None.
        tags: Your own labels for the rows.
        progress: A function that is told of each step.
        include_data: Whether the rows keep your data, which by default they leave out.
        keywords: Those of a NumPyro model, whose potential energy is then compared. A rival or a
            baseline is another model with the same latent sites, or a function of their values.
    """
    configs, rivals, writer = _named(config_for(f, config)), others.named(rivals), Writer(log)
    _check_variants(f, configs, rivals, rival_timeout_s)
    rows, labels = [], tags_of(tags)
    options = as_options(rivals, baseline, rival_timeout_s)
    with devices.using(device):
        for size, own in _sized(args, sizes).items():
            subject = subject_of(f, own, keywords, argnums, has_aux)
            alike = partial(_like, subject, own, keywords)
            theirs = {name: x if isinstance(x, str) else alike(x) for name, x in rivals.items()}
            say = partial(_say, progress, subject.name + (f" {size}" if size else ""))
            parts: Row = {f"rival {name}": x for name, x in rivals.items() if callable(x)}
            parts["baseline"] = baseline
            shared = {"size": size, "tags": labels, "options": options}
            with ExitStack() as stack:
                built = partial(others.variant_of, timeout_s=rival_timeout_s, stack=stack)
                twin = baseline and alike(baseline)
                variants, failed = _variants(subject, configs, theirs, built, twin, say)
                say("timing")
                run = Run(subject, writer, parts, include_data=include_data, **shared)
                run.add(*_measured(run, subject, variants), *failed)
            rows += run.rows
    for row in (with_data(row) for row in rows if row["status"] not in ("ok", *OUT_OF_REACH)):
        warn(f"{row['variant']}: {row['message']}", RuntimeWarning)
    return Comparison(frame(rows))


def _like(subject: Subject, args: Any, keywords: Mapping[str, Any], f: Function) -> Function:
    """Beside a model, another model stands for its potential too."""
    is_one = posterior_of(subject.f) and is_model(f, args, keywords)
    return subject_of(f, args, keywords, 0, False).f if is_one else f


def _say(progress: Progress | None, name: str, step: str) -> None:
    if progress is not None:
        progress(f"{name}: {step}")


def _named(config: Configs) -> dict[str, Config]:
    if isinstance(config, Mapping):
        if not all(isinstance(each, Config) for each in config.values()):
            raise TypeError("a mapping for config must go from a variant's name to a Config")
        return {str(name): each for name, each in config.items()}
    if isinstance(config, list | tuple):
        return {f"config {k}": checked(each) for k, each in enumerate(config, 1)}
    return {COARSENED: checked(config)}


def _check_variants(
    f: Any, configs: Mapping[str, Config], rivals: Mapping[str, Any], timeout_s: Any
) -> None:
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}")
    if not (isinstance(timeout_s, int | float) and timeout_s > 0):
        raise ValueError(f"rival_timeout_s must be a positive number of seconds, not {timeout_s!r}")
    names = [BASELINE, AS_IS, _EMPTY_CALL, *configs, *rivals]
    names += [UNJITTED] * (rivals.get(UNJITTED) != EAGER)
    for name in (name for name in names if names.count(name) > 1):
        raise ValueError(f"the name {name!r} is taken by another variant")


def _sized(args: tuple[Any, ...], sizes: Any) -> dict[str | None, tuple[Any, ...]]:
    if sizes is None:
        return {None: args}
    if args:
        raise TypeError("give either arguments or sizes, not both")
    if not isinstance(sizes, Mapping) or not all(isinstance(x, tuple) for x in sizes.values()):
        raise TypeError("sizes must map each size to a tuple of arguments, as in {100: (x, y)}")
    return {str(size): own for size, own in sizes.items()}


def _variants(
    subject: Subject,
    configs: Mapping[str, Config],
    rivals: Mapping[str, others.Rival],
    built: Callable[..., Variant],
    twin: Function | None,
    say: Progress,
) -> tuple[dict[str, Variant], list[Row]]:
    """Those that can be timed, the baseline first; and a row for each rival that cannot."""
    own = {}
    for name, config in configs.items():
        say(f"compiling {name}")
        own[name] = _ours(subject, config)
    say("compiling JAX's own")
    first = by_jax(subject, f := subject.on_pure_args(twin) if twin else subject.pure.f)
    if twin is not None and unbound(twin) is not unbound(subject.f):
        first = first._replace(message=f"JAX is given {name_of(twin)}. {first.message}".strip())
    jitted = AS_IS if subject.argnums is None else BASELINE
    baseline = jitted if first.executable.compiled else UNJITTED
    expected, failed = first.executable.call(), []
    for name, rival in (x for x in rivals.items() if x[0] != baseline):
        say(f"compiling {name}")
        try:
            own[name] = built(rival, subject, f, expected)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            status, message = error.args if isinstance(error, Failed) else ("error", cause)
            row = {"variant": name, "baseline": baseline, "status": status, "message": message}
            failed.append({"kind": "comparison", **row})
    checks = {name: _checked(variant, expected, baseline) for name, variant in own.items()}
    variants = {baseline: first._replace(error=0.0), **checks}
    results = (variant.executable.call() for variant in variants.values())
    if not _is_finite(subject, expected) and not any(_is_finite(subject, x) for x in results):
        return {name: _not_finite(variant) for name, variant in variants.items()}, failed
    return variants, failed


def _is_finite(subject: Subject, result: Any) -> bool:
    """Auxiliary results may be anything, and so may an infinity of a function taken as it is."""
    if subject.argnums is None:
        return not any(np.isnan(leaf).any() for leaf in as_numbers(result))
    return bad_phase(result, subject.pure.has_aux) is None


def _not_finite(variant: Variant) -> Variant:
    message = "every variant gives a NaN or an infinity. wb.find_nan says where it arises."
    is_ok = variant.status == "ok"
    return variant._replace(status="not finite", message=message) if is_ok else variant


def _ours(subject: Subject, config: Config) -> Variant:
    if subject.is_traceable:
        executable = subject.compiled(config)
        failure = executable.compilation and executable.compilation.failure
        return Variant(
            executable, config, message=f"it is left to JAX: {failure}" if failure else ""
        )
    # If the fault is in the function itself, this raises it as the user would meet it.
    (executable := unjitted(subject, subject.pure.function(config))).call()
    return Variant(executable, config, message="it cannot be traced, so it is left to JAX")


def _checked(variant: Variant, expected: Any, baseline: str) -> Variant:
    got = variant.executable.call()
    if shapes_of(got) != shapes_of(expected):
        raise ValueError(
            f"the baseline gives the shapes {shapes_of(expected)}, and f {shapes_of(got)}"
        )
    want = as_numbers(expected)
    error, excess = excess_error(got, mended(want, got))
    if excess <= 1:
        count = sum(int(np.sum(~np.isfinite(leaf))) for leaf in want)
        note = f" {count} of its numbers are not checked, since those of {baseline} are not finite."
        return variant._replace(error=error, message=(variant.message + note * (count > 0)).strip())
    message = f"it differs from {baseline} by {error:.1e}, which is over half the digits."
    message += f" {variant.message[:1].upper()}{variant.message[1:]}"
    return variant._replace(error=error, status="differs", message=message.strip())


def _measured(run: Run, subject: Subject, variants: Mapping[str, Variant]) -> list[Row]:
    calls = {
        name: variant.executable.call for name, variant in variants.items() if not variant.samples
    }
    count = len(jax.tree.leaves(next(iter(calls.values()))()))
    empty = subject.jitted(lambda *_: [np.float32(k) for k in range(count)])
    assert empty is not None
    times = interleaved(calls | {_EMPTY_CALL: empty.call})
    cost = float(np.median(times[_EMPTY_CALL]))
    rows = [run.comparison(name, variant, times) for name, variant in variants.items()]
    return [
        x | {"call_cost_s": cost, "at_call_cost": x["time_s"] < _CALL_COSTS * cost} for x in rows
    ]
