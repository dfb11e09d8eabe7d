"""Taking a config to a program: whether it fits, which call it is for, and what is lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from workbench.api.traced import Traced
from workbench.compiler.pipeline.compilation import Compilation
from workbench.config import Config, ConfigMismatch, ConfigWarning, decision_named, listed
from workbench.warning import warn


def family_of(traced: Traced, *, is_gradient: bool) -> str:
    """The `Config.family` of a config that is tuned for the program, or for its gradient."""
    return f"{'gradient' if is_gradient else 'function'}-{traced.outline_digest}"


def is_for_gradient(config: Config) -> bool | None:
    """Whether it was tuned for a gradient, if that is known."""
    return config.family.startswith("gradient") if config.program and config.family else None


def is_exact(config: Config, traced: Traced) -> bool:
    return config.program is None or config.program in traced.fingerprints


def fits(config: Config, traced: Traced) -> bool:
    """Whether it is for this program, at any size."""
    return is_exact(config, traced) or (config.family or "").endswith(traced.outline_digest)


def check_program(config: Config, traced: Traced, name: str) -> None:
    if not fits(config, traced):
        raise ConfigMismatch(
            f"the config was tuned for {config.program}, and {name} at these shapes and dtypes is "
            f"{traced.fingerprint}. Tune it, or apply what still fits with wb.jit or with "
            "dataclasses.replace(config, program=None)"
        )


@dataclass(eq=False)
class Offer:
    """The config of a `wb.jit` that is being traced. A gradient inside it may take that."""

    config: Config
    is_taken: bool = False

    def taken_by(self, own: Config, traced: Traced) -> Config:
        """The config for a call that has its `own`."""
        is_meant = is_for_gradient(self.config) is not False and fits(self.config, traced)
        takes = is_meant and own in (Config(), self.config)
        self.is_taken |= takes or self.config == Config()
        return self.config if takes else own


_offer: ContextVar[Offer | None] = ContextVar("offer", default=None)


def current_offer() -> Offer | None:
    return _offer.get()


@contextmanager
def offering(offer: Offer | None) -> Iterator[None]:
    token = _offer.set(offer)
    try:
        yield
    finally:
        _offer.reset(token)


def warn_of_unmatched(compilation: Compilation, *, has_lowered: bool = True) -> None:
    """Name the decisions that found no site. XLA's kernels do not exist yet, so theirs are left."""
    pipeline, name = compilation.pipeline, compilation.name
    late = [] if has_lowered else pipeline.passes(pipeline.lowering)
    unknown = {x.name for each in late for x in each.decisions}
    lost = [
        key
        for key in compilation.config.decisions
        if "@" in key and key not in compilation.context.used
        if (own := decision_named(key)).site not in ("kernel", "pass") and own.name not in unknown
    ]
    said = [*compilation.context.adjusted]
    if lost:
        said.append(f"{name} has no site for {listed(compilation.config, lost)}")
    if said and compilation.failure is None:
        message = f"the config does not wholly match: {'; '.join(said)}. The rest of it applies"
        warn(message, ConfigWarning)
