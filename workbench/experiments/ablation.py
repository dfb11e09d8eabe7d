"""What each pass is worth, from rows of the log in which it was switched off."""

import statistics
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from workbench.compiler.passes import order
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.diagnostics.tables import Row, Table, records, times
from workbench.diagnostics.timing import Ratio, paired_ratio
from workbench.experiments.columns import settings_of
from workbench.experiments.labels import named
from workbench.experiments.tables import Comparison

#: The name of the whole gain over JAX, beside those of the passes.
WHOLE = "over JAX"
_KEYS = ["program", "size", "device", "jax", "pass"]
_OFF = f"{USE_PASS.name}@"


def worths(rows: pd.DataFrame) -> pd.DataFrame:
    """For each program and pass: the time without the pass, over the time with it.

    Over several runs, as for several seeds, `worth` is the geometric mean, and the interval from
    `low` to `high` covers that of each. It is missing if a result was not right.
    """
    rows = named(rows)
    rows = rows[(rows.kind == "comparison") & rows.config.notna()]
    has_switch = rows.config.str.contains(_OFF, regex=False) | (rows.origin == "ablate")
    rows = rows[rows.run.isin(rows.run[has_switch])]
    found = [x for _, run in rows.groupby("run", sort=False) for x in _worths(records(run))]
    table = pd.DataFrame(found, columns=[*_KEYS, "worth", "low", "high"])
    return table.groupby(_KEYS, sort=False, dropna=False, as_index=False).agg(
        worth=("worth", lambda x: np.exp(np.mean(np.log(x.to_numpy(float))))),
        low=("low", "min"),
        high=("high", "max"),
        runs=("worth", "size"),
    )


def _worths(run: list[Row]) -> Iterator[Row]:
    """The first config of a run is the one that the others each take a pass from."""
    whole, *others = run
    base, ratios = settings_of(whole["config"]).items(), {}
    for row in others:
        match list(settings_of(row["config"]).items() - base):
            case [(key, False)] if key.startswith(_OFF):
                ratios[key.removeprefix(_OFF)] = row, paired_ratio(row["samples"], whole["samples"])
    if ratios or whole["origin"] == "ablate":
        ratios[WHOLE] = whole, Ratio(whole["speedup"], whole["speedup_low"], whole["speedup_high"])
    for name, (row, (worth, low, high)) in ratios.items():
        is_right = row["status"] == whole["status"] == "ok"
        place = {key: whole[key] for key in _KEYS[:-1]}
        yield place | {"pass": name, "worth": worth if is_right else None, "low": low, "high": high}


def passes_in(found: pd.DataFrame) -> list[str]:
    """In the order that they run."""
    names, known = set(found["pass"]) - {WHOLE}, order.current().by_name
    return [*(x for x in known if x in names), *sorted(names.difference(known))]


def cases_in(found: pd.DataFrame) -> pd.Series:
    """A name for each row's program, with whatever else is not the same throughout."""
    label = found.program.astype("string")
    for key, prefix in {"size": " ", "device": " ", "jax": ", JAX "}.items():
        if found[key].nunique(dropna=False) > 1:
            label += (prefix + found[key].astype("string")).fillna("")
    return label


def table_of(rows: pd.DataFrame) -> Table:
    """The longer of the two lists runs down the page."""
    found = worths(rows)
    if found.empty:
        return Table(["program"], [])
    ratios: dict[str, dict[str, Ratio]] = {}
    for case, row in zip(cases_in(found), records(found), strict=True):
        ratio = Ratio(row["worth"] or np.nan, row["low"], row["high"])
        ratios.setdefault(case, {})[row["pass"]] = ratio
    names = [*passes_in(found), WHOLE]
    if len(ratios) > 1:
        ratios["geometric mean"] = {name: _mean(name, ratios.values()) for name in names}
    lines = [["program", *names]]
    lines += [[case, *(_cell(own.get(name)) for name in names)] for case, own in ratios.items()]
    if len(names) > len(ratios):
        lines = list(map(list, zip(["pass", *names], *lines[1:], strict=True)))
    return Table(lines[0], lines[1:], 1, list(_notes(found, has_mean=len(ratios) > 1)))


def _mean(name: str, cases: Iterable[Mapping[str, Ratio]]) -> Ratio:
    ratios = (own.get(name, Ratio(1, 1, 1)) for own in cases)
    return Ratio(*map(statistics.geometric_mean, zip(*ratios, strict=True)))


def _cell(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    if np.isnan(ratio.median):
        return "not right"
    return f"{times(ratio.median)} ({times(ratio.low)[:-1]} to {times(ratio.high)[:-1]})"


def _notes(found: pd.DataFrame, *, has_mean: bool) -> Iterator[str]:
    yield (
        "Each figure is the time without that pass over the time with every pass, with its 95% "
        "interval. Passes stand in for one another, so these do not multiply to the whole speedup, "
        f"which is given as {WHOLE}."
    )
    if has_mean:
        yield "A dash marks a pass that changed nothing, which counts as 1 in a mean."
    if found.runs.max() > 1:
        yield "With several seeds, a figure is their geometric mean, and its interval covers all."
    if found.worth.isna().any():
        yield "A result is not right if it is not finite, or if it differs from JAX's."
    releases, devices = (", ".join(found[key].unique()) for key in ("jax", "device"))
    yield f"Measured with JAX {releases} on {devices}."


class Ablation(Comparison):
    """Rows of the log that show as a table of programs and passes."""

    @property
    def worths(self) -> pd.DataFrame:
        """The table's figures, with a row for each program and pass."""
        return worths(self)

    def _table(self) -> Table:
        return table_of(self)
