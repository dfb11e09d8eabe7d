"""The table of operations' entries. Every file here is read, so a new one needs no mention."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
