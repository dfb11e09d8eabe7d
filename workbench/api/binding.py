"""`bind`: coarsening across calls."""

import inspect
import sys
from contextlib import suppress
from functools import cached_property
from typing import Any

from workbench.api.calls import Function, name_of
from workbench.api.data import WithData, config_for, snapshot, unstaged
from workbench.api.transforms import coarsen
from workbench.config import Config, checked


def bind(f: Function, /, **data: Any) -> Function:
    """`f` with these arguments fixed, and with what they alone decide done once.

    The result takes the other arguments. It is coarsened, for `jax.grad`, an optimiser or a sampler
    to call, and `grad`, `explain`, `compare`, `tune` and `Workbench` take it as any function. If
    `f` is a NumPyro model, so is the result.

    A `Config` under the name `config` is not data, but says how it is compiled.

    The data are copied. Their summaries are made at the first call, which gives the shapes of the
    other arguments. Other data of the same shapes reuse the analysis and the executable.
    """
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    config = config_for(f, data.pop("config") if isinstance(data.get("config"), Config) else None)
    with suppress(ValueError):
        signature = inspect.signature(f)
        try:
            signature.bind_partial(**data)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise TypeError(f"cannot bind {name_of(f)}({names}): it {error}") from None
    data = {name: snapshot(name, value) for name, value in data.items()}
    if isinstance(f, _Bound):
        return _restored(f.func, f.keywords | data, config)
    return _restored(f, data, config)


class _Bound(WithData):
    config: Config | None = None

    def __init__(self, f: Function, /, **_: Any) -> None:
        self.__name__, self.__doc__ = name_of(f), f.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.func, self.keywords, self.config)

    def __repr__(self) -> str:
        return f"<{self.__name__}, with {', '.join(self.keywords) or 'no data'} bound>"

    @cached_property
    def _coarsened(self) -> Function:
        return coarsen(self)

    @cached_property
    def _model(self) -> Any:
        from workbench.api.numpyro_models import Model

        return Model(unstaged(self), checked(self.config))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_handled = getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", None)
        is_model = is_handled and not self._model.is_pure(args, kwargs)
        return (self._model if is_model else self._coarsened)(*args, **kwargs)


def _restored(f: Function, data: dict[str, Any], config: Config | None = None) -> _Bound:
    bound = _Bound(f, **data)
    bound.config = config
    return bound
