"""The ways to run or differentiate a loop: a class in a file for each.

Every file here is read, so a new one needs no mention. The chooser is `passes.loops.choose`. The
decisions that it declares from this list are what the controls and the tuner show and search.
"""

import importlib
import pkgutil

from workbench.compiler.passes.loops.strategies.base import Mode

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

MODES = tuple(sorted(Mode.found, key=lambda mode: mode.rank))
