"""Stripping a winner to the decisions that matter, and measuring what each of those is worth."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from workbench.compiler.rewrite import Choice
from workbench.tuning.space import Settings, Space, Trial, changed, changes_of, decision_of

#: A decision is dropped if the program keeps this share of its speed without it.
_AS_QUICK = 0.975


class Part(NamedTuple):
    """One decision of a candidate, at a site and its twins."""

    keys: tuple[str, ...]
    choice: Choice
    #: The choice without it.
    usual: Choice


def parts_of(trial: Trial, default: Trial) -> list[Part]:
    """Those that are likeliest to be idle come first."""
    own = {key for key, _ in changes_of(trial.settings, default) if key in trial.sites}
    found: dict[tuple[str, Choice], Part] = {}
    for key in sorted(own, key=lambda key: (trial.sites[key].weight, key)):
        site = trial.sites[key]
        choice, usual = (x.settings.get(key, site.default) for x in (trial, default))
        twin = min(site.twins or [key]), choice
        found[twin] = Part((*(found[twin].keys if twin in found else ()), key), choice, usual)
    return list(found.values())


def strip(space: Space, tried: Callable[[Settings], Trial | None]) -> dict[str, float]:
    """Undo each part of the best in turn. Returns the speedup that each key which stays is worth.

    `tried` times a candidate beside the best, and gives None when there is no more time.
    """
    worth: dict[str, float] = {}
    for part in parts_of(space.best, space.default):
        best = space.best
        keys = [key for key in part.keys if key in best.sites]
        without = changed(best, ((key, part.usual) for key in keys), with_twins=False)
        # With no other decision left, the search has already shown that this one pays.
        if without in (best.settings, space.default.settings):
            continue
        if (trial := tried(without)) is None:
            break
        is_as_quick = trial.gain is not None and trial.gain.median >= _AS_QUICK
        is_needed = trial.settings == space.default.settings or trial.is_much_larger_than(best)
        if trial.code == best.code or (is_as_quick and not is_needed):
            space.best = trial
        elif trial.gain:
            worth |= dict.fromkeys(keys, 1 / trial.gain.median)
    return worth


def worth_table(
    winner: Trial, default: Trial, worth: dict[str, float], speedup: float
) -> pd.DataFrame:
    """A decision that stands alone is worth the whole `speedup` over the default."""
    parts = parts_of(winner, default)
    rows = [
        (
            decision_of(keys[0]),
            choice,
            speedup if len(parts) == 1 else worth.get(keys[0], math.nan),
            ", ".join(dict.fromkeys(winner.sites[key].line for key in keys)),
            keys,
        )
        for keys, choice, _ in parts
    ]
    table = pd.DataFrame(rows, columns=["decision", "choice", "worth", "line", "keys"])
    return table.sort_values("worth", ascending=False, ignore_index=True)
