"""A NumPyro model whose costly sites have coarsened totals.

The model runs once, as it is, and its messages meet the caller's handlers as usual. So the trace is
NumPyro's own. If the code that asked for the trace is known to want only each site's total, the
operations of that run are recorded, and those that lead to the totals are coarsened. What that
leaves of the work on the rows is dead code. Any other caller computes the rows. A sampler wants
only the potential energy, so for it the sum over all sites is coarsened as one program.
"""

import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers, primitives
from numpyro.infer import elbo, util

from workbench import compat
from workbench.api.calls import Call, Function, name_of
from workbench.api.densities import Densities
from workbench.api.staging import CoarseningWarning
from workbench.api.traced import trace
from workbench.config import Config
from workbench.warning import warn

Site = dict[str, Any]

_MOST_SIGNATURES = 1024

# A density is then shown at the line of the model, and not at one of a distribution's.
compat.hide_from_source_lines(os.path.dirname(primitives.__file__))
compat.hide_from_source_lines(__file__)


def _code_of(owner: Any, name: str) -> CodeType | None:
    """None in a release of NumPyro that lacks it, where the rows are then computed."""
    return getattr(getattr(owner, name, None), "__code__", None)


_GET_TRACE = _code_of(handlers.trace, "get_trace")
#: It is behind `log_density`, `potential_energy`, the samplers and `Trace_ELBO`.
_LOG_PROBS = _code_of(util, "compute_log_probs")
#: The callers of that which want only the sum over all the sites, the innermost first.
_POTENTIAL = _code_of(util, "log_density"), _code_of(util, "potential_energy")
_MEAN_FIELD = _code_of(elbo.TraceMeanField_ELBO, "loss_with_mutable_state")
_MEAN_FIELD_SUM = _code_of(elbo, "_get_log_prob_sum")


class _Consumer(NamedTuple):
    """Code of NumPyro's that is tracing the model, and will add up the log densities of sites."""

    #: Its trace, so far.
    sites: dict[str, Site]
    #: The code that takes a site's `fn` and `scale` for that sum, and for nothing else.
    reader: CodeType | None
    sums_latents: bool
    #: If all that it wants is the potential energy, the unconstrained values that it is taken at.
    latents: Any = None

    def wants_total(self, site: Site) -> bool:
        """A latent site in a `scan` counts, since its density would keep NumPyro's loop alive."""
        is_in_loop = self.sums_latents and site.get("_control_flow_done")
        return site["type"] == "sample" and bool(
            site["is_observed"] or is_in_loop or self.latents is not None
        )


def _latents_in(frame: Any) -> Any:
    for code in _POTENTIAL:
        if (frame := frame.f_back) is None or frame.f_code is not code:
            return None
    return frame.f_locals.get("params")


def _consumer() -> _Consumer | None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is not _GET_TRACE or (caller := frame.f_back) is None:
            continue
        sites = frame.f_locals["self"].trace
        if caller.f_code is _LOG_PROBS and caller.f_locals.get("sum_log_prob"):
            return _Consumer(sites, _LOG_PROBS, True, _latents_in(caller))
        if any(caller.f_code is x for x in getattr(_MEAN_FIELD, "co_consts", ())):
            return _Consumer(sites, _MEAN_FIELD_SUM, sums_latents=False)
    return None


def total_of(site: Site) -> Any:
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


class _Places(primitives.Messenger):
    """It notes where each site's statement is, which is then the line of its density too."""

    def __init__(self) -> None:
        super().__init__()
        self.by_site: dict[str, Any] = {}

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "sample":
            self.by_site[msg["name"]] = compat.here()


#: From a run, its program and that program's inputs, to the potential or a list of the totals.
Compiler = Callable[["Run", Any, Sequence[Any]], Any]


class Run:
    """One call of a model for a consumer. It has the `places` of the sites that it added."""

    def __init__(
        self,
        name: str,
        consumer: _Consumer,
        tape: compat.Tape,
        places: dict[str, Any],
        compiler: Compiler,
    ) -> None:
        self._name, self.consumer, self._tape = name, consumer, tape
        self._places, self._compiler = places, compiler

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        """They are made when the first is read, which is when NumPyro would compute densities."""
        totals = {}
        with self._tape.recording():
            for name, place in self._places.items():
                site = self.consumer.sites[name]
                # The consumer will meet the same fault, and report it in its own words.
                with suppress(Exception), compat.as_if_at(place):
                    if isinstance(site, _Summed) and self.consumer.wants_total(site):
                        totals[name] = total_of(site)
        return totals

    @cached_property
    def totals(self) -> dict[str, Any]:
        """If only their sum is wanted, the first site has all of it."""
        totals, latents = self._recorded, self.consumer.latents
        sites = (self.consumer.sites[name] for name in self._places)
        given = [x["value"] for x in sites if _is_given(x)] if latents is None else latents
        results = list(totals.values())
        try:
            if latents is not None and results:
                with self._tape.recording(), compat.as_if_at(self._places[[*totals][-1]]):
                    results = [-sum(results[1:], results[0])]
            jaxpr, inputs = self._tape.program(results, jax.tree.leaves(given))
        except Exception as error:
            _warn(self._name, error)
            return totals
        # The model's own run has had these effects already.
        if jaxpr.effects or not results:
            return totals
        found = self._compiler(self, jaxpr, inputs)
        if latents is not None:
            found = [-found, *[0.0] * (len(totals) - 1)]
        return dict(zip(totals, found, strict=True))

    def parts(self) -> dict[str, tuple[Any, Any]]:
        """For each site, its place, and the jaxpr of all the work that its total needs."""
        given = jax.tree.leaves(self.consumer.latents)
        return {
            name: (self._places[name], self._tape.program([total], given)[0])
            for name, total in self._recorded.items()
        }


class _Summed(Site):
    """A site that shows its total to the consumer's reader, and is as it was to any other code."""

    def __init__(self, name: str, run: Run) -> None:
        super().__init__(run.consumer.sites[name])
        self._name, self._run = name, run

    def __getitem__(self, key: str) -> Any:
        value, consumer = super().__getitem__(key), self._run.consumer
        caller = getattr(inspect.currentframe(), "f_back", None)
        if key not in ("fn", "scale") or caller is None or caller.f_code is not consumer.reader:
            return value
        total = self._run.totals.get(self._name)
        # The consumer may return its trace, which is to hold nothing of ours.
        consumer.sites[self._name] = dict(self)
        if total is None:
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


def called(model: Callable[[], Any], name: str, compiler: Compiler) -> Any:
    if (consumer := _consumer()) is None or not _is_being_compiled():
        return model()
    if fault := _fault_in_recording():
        _warn(name, fault)
        return model()
    tape, earlier = compat.Tape(), set(consumer.sites)
    with tape.recording(), (places := _Places()):
        result = model()
    added = {key: places.by_site.get(key) for key in consumer.sites if key not in earlier}
    run = Run(name, consumer, tape, added, compiler)
    for key in added:
        if consumer.wants_total(consumer.sites[key]):
            consumer.sites[key] = _Summed(key, run)
    return result


class Sent(BaseException):
    """It passes a model's own `except`, and the tries at tracing in other ways."""


class _Stop(primitives.Messenger):
    def process_message(self, msg: Site) -> None:
        raise Sent


class Model:
    """A function that is called under NumPyro's handlers. It may be pure, and so no model."""

    def __init__(self, function: Function, config: Config) -> None:
        self._function, self._densities = function, Densities(name_of(function), config)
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
        except (Sent, Exception):
            # A fault may come before the first site, and the function as it is cannot be wrong.
            return False
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = partial(self._function, *args, **kwargs)
        return called(model, name_of(self._function), self._compiled)

    def _compiled(self, run: Run, jaxpr: Any, inputs: Sequence[Any]) -> Any:
        if run.consumer.latents is None:
            return self._densities.totals(jaxpr, inputs)
        return self._densities.potential(jaxpr, inputs)
