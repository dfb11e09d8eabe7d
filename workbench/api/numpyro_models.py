"""A NumPyro model whose costly sites have coarsened totals.

The model runs once, as it is, and its messages meet the caller's handlers as usual. So the trace is
NumPyro's own. If the code that asked for the trace is known to want only each site's total, the
operations of that run are recorded, and those that lead to the totals are coarsened. What that
leaves of the work on the rows is dead code. Any other caller computes the rows.
"""

import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from numpyro import handlers, primitives
from numpyro.infer import elbo, util

from workbench import compat
from workbench.api.calls import Call, Function, name_of
from workbench.api.staging import CoarseningWarning
from workbench.api.traced import trace
from workbench.api.transforms import coarsen
from workbench.warning import warn

Site = dict[str, Any]

_MOST_SIGNATURES = 1024


def _code_of(owner: Any, name: str) -> CodeType | None:
    """None in a release of NumPyro that lacks it, where the rows are then computed."""
    return getattr(getattr(owner, name, None), "__code__", None)


_GET_TRACE = _code_of(handlers.trace, "get_trace")
#: It is behind `log_density`, `potential_energy`, the samplers and `Trace_ELBO`.
_LOG_PROBS = _code_of(util, "compute_log_probs")
_MEAN_FIELD = _code_of(elbo.TraceMeanField_ELBO, "loss_with_mutable_state")
_MEAN_FIELD_SUM = _code_of(elbo, "_get_log_prob_sum")


class _Consumer(NamedTuple):
    """Code of NumPyro's that is tracing the model, and will add up the log densities of sites."""

    #: Its trace, so far.
    sites: dict[str, Site]
    #: The code that takes a site's `fn` and `scale` for that sum, and for nothing else.
    reader: CodeType | None
    sums_latents: bool

    def wants_total(self, site: Site) -> bool:
        """A latent site in a `scan` counts, since its density would keep NumPyro's loop alive."""
        is_in_loop = self.sums_latents and site.get("_control_flow_done")
        return site["type"] == "sample" and bool(site["is_observed"] or is_in_loop)


def _consumer() -> _Consumer | None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is not _GET_TRACE or (caller := frame.f_back) is None:
            continue
        sites = frame.f_locals["self"].trace
        if caller.f_code is _LOG_PROBS and caller.f_locals.get("sum_log_prob"):
            return _Consumer(sites, _LOG_PROBS, sums_latents=True)
        if any(caller.f_code is x for x in getattr(_MEAN_FIELD, "co_consts", ())):
            return _Consumer(sites, _MEAN_FIELD_SUM, sums_latents=False)
    return None


def _total_of(site: Site) -> Any:
    intermediates = [site["intermediates"]] if site["intermediates"] else []
    rows = site["fn"].log_prob(site["value"], *intermediates)
    return jnp.sum(rows if site["scale"] is None else site["scale"] * rows)


def _is_given(site: Site) -> bool:
    """Whether a handler supplies its value, which is then an argument of the coarsened code."""
    if site["type"] == "plate":
        size, subsample_size = site["args"]
        return subsample_size not in (None, size)
    is_latent = site["type"] == "sample" and not site["is_observed"]
    return (is_latent or site["type"] == "param") and not site.get("_control_flow_done")


class _Run:
    """One call of a model for a consumer, with the `sites` that it added to the trace."""

    def __init__(self, name: str, consumer: _Consumer, tape: compat.Tape, sites: list[str]) -> None:
        self._name, self.consumer, self._tape, self._sites = name, consumer, tape, sites

    @cached_property
    def totals(self) -> dict[str, Any]:
        """They are made when the first is read, which is when NumPyro would compute densities."""
        sites, totals = {name: self.consumer.sites[name] for name in self._sites}, {}
        with self._tape.recording():
            for name, site in sites.items():
                # The consumer will meet the same fault, and report it in its own words.
                with suppress(Exception):
                    if self.consumer.wants_total(site):
                        totals[name] = _total_of(site)
        given = [site["value"] for site in sites.values() if _is_given(site)]
        return dict(zip(totals, self._coarsened(list(totals.values()), given), strict=True))

    def _coarsened(self, totals: list[Any], given: list[Any]) -> Any:
        try:
            jaxpr, inputs = self._tape.program(totals, jax.tree.leaves(given))
        except Exception as error:
            _warn(self._name, error)
            return totals
        # The model's own run has had these effects already.
        if jaxpr.effects:
            return totals

        def density(*values: Any) -> Any:
            return jaxpr_as_fun(jaxpr)(*values)

        density.__name__ = self._name
        return coarsen(density)(*inputs)


class _Summed(Site):
    """A site that shows its total to the consumer's reader, and is as it was to any other code."""

    def __init__(self, name: str, run: _Run) -> None:
        super().__init__(run.consumer.sites[name])
        self._name, self._run = name, run

    def __getitem__(self, key: str) -> Any:
        value, consumer = super().__getitem__(key), self._run.consumer
        caller = getattr(inspect.currentframe(), "f_back", None)
        if key not in ("fn", "scale") or caller is None or caller.f_code is not consumer.reader:
            return value
        # The consumer may return its trace, which is to hold nothing of ours.
        consumer.sites[self._name] = dict(self)
        if (total := self._run.totals.get(self._name)) is None:
            return value
        if key == "scale":
            return None
        return SimpleNamespace(shape=value.shape, log_prob=lambda *_: total)


def _warn(name: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    warn(f"{name} is left to NumPyro: recording it failed with {reason}", CoarseningWarning)


@cache
def _fault_in_recording() -> Exception | None:
    """A tape uses JAX's internals. If they have changed, that must not show in a model's run."""

    def probe(x: Any) -> None:
        with (tape := compat.Tape()).recording():
            y = jax.nn.relu(jnp.asarray(2.0) * x)
        tape.program([y], [])

    try:
        jax.eval_shape(probe, 1.0)
    except Exception as error:
        return error.with_traceback(None)
    return None


def _is_being_compiled() -> bool:
    """If not, NumPyro computes the rows at once, and a summary would only add to that."""
    return isinstance(jax.lax.neg(0), jax.core.Tracer)


def _called(model: Callable[[], Any], name: str) -> Any:
    if (consumer := _consumer()) is None or not _is_being_compiled():
        return model()
    if fault := _fault_in_recording():
        _warn(name, fault)
        return model()
    tape, earlier = compat.Tape(), set(consumer.sites)
    with tape.recording():
        result = model()
    added = [key for key in consumer.sites if key not in earlier]
    run = _Run(name, consumer, tape, added)
    for key in added:
        if consumer.wants_total(consumer.sites[key]):
            consumer.sites[key] = _Summed(key, run)
    return result


class _Sent(BaseException):
    """It passes a model's own `except`, and the tries at tracing in other ways."""


class _Stop(primitives.Messenger):
    def process_message(self, msg: Site) -> None:
        raise _Sent


class Model:
    """A function that is called under NumPyro's handlers. It may be pure, and so no model."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._is_pure: dict[Any, bool] = {}

    def is_pure(self, args: Any, kwargs: Any) -> bool:
        """Whether this call can be traced, and sends the handlers no message."""
        call = Call(args, kwargs)
        if (key := call.signature(call.wrapped(call.floats))) not in self._is_pure:
            if len(self._is_pure) > _MOST_SIGNATURES:
                self._is_pure.clear()
            self._is_pure[key] = self._traces_alone(call)
        return self._is_pure[key]

    def _traces_alone(self, call: Call) -> bool:
        try:
            with _Stop():
                trace(self._function, *call.wrapped(()), ())
        except (_Sent, Exception):
            # A fault may come before the first site, and the function as it is cannot be wrong.
            return False
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _called(lambda: self._function(*args, **kwargs), name_of(self._function))
