"""What the cost model knows of a move. None of it names a program or a site."""

import math

from workbench.compiler.rewrite import Choice
from workbench.tuning.space import Site, Trial, decision_of

Features = dict[str, float]


def _log(x: float) -> float:
    return math.log2(1 + max(0.0, float(x)))


def of_parent(parent: Trial) -> Features:
    """Its decisions, its compiled code, and where a profile says that its time goes."""
    seconds = parent.seconds or 1e-6
    found = {"parent time": _log(seconds * 1e6), "parent estimate": 0.0}
    # For each microsecond, which says how much of the time each kind of work could account for.
    found |= {f"parent {name}": _log(n / (seconds * 1e6)) for name, n in parent.work.items()}
    found["parent estimate"] = _log(1e3 * parent.work.get("estimate", 0) / seconds)
    for (kind, _), share in parent.profile.items():
        found[f"time in {kind}"] = found.get(f"time in {kind}", 0) + share
    for key, choice in parent.settings.items():
        found[f"has {decision_of(key)}"] = 1
        found[f"has {decision_of(key)}={choice}"] = 1
    return found


def of_move(parent: Trial, key: str, choice: Choice) -> Features:
    site, name = parent.sites[key], decision_of(key)
    before = parent.settings.get(key, site.default)
    found = {name: 1.0, f"{name}={choice}": 1.0, f"from {name}={before}": 1.0, site.group: 1.0}
    found |= {f"site {trait}": _log(x) for trait, x in site.traits.items()}
    found |= {
        "weight": site.weight,
        "twins": len(site.twins),
        "is undone": choice == site.default,
        "measured share": parent.share_of(site),
    }
    if type(choice) is int and choice:
        row = site.traits.get("largest", 0) / site.traits.get("length", 1)
        found |= {"number": _log(choice), "block": _log(choice * row)}
        found["blocks"] = _log(site.traits.get("length", 0) / choice)
    return found | _estimated(site, before, choice, parent.seconds)


def _estimated(site: Site, before: Choice, choice: Choice, seconds: float | None) -> Features:
    """The core's estimates of the two choices, where it has both."""
    old, new = site.estimates.get(before), site.estimates.get(choice)
    if not old or not new:
        return {}
    saved = (old - new) / (seconds or old)
    return {"estimated": 1, "estimated gain": math.log(old / new), "estimated saving": saved}
