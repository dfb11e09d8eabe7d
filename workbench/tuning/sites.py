"""The sites of a search, from the record of a compilation."""

import math
from collections import defaultdict

from workbench.compiler.cost import estimate, target
from workbench.compiler.ir.nodes import Loop, Op
from workbench.compiler.ir.table import definition, is_elementwise, largest_size
from workbench.compiler.passes.lowering.options import SCHEDULE_DECISIONS
from workbench.compiler.passes.schedule.tiling import TILE
from workbench.compiler.rewrite.records import Chosen, Record
from workbench.config import Config
from workbench.diagnostics.trace.sources import short_name
from workbench.formats.sites import former_name
from workbench.tuning.space import Site, decision_of

#: The settings of `Config` that are searched as if they were decisions.
SETTINGS = {"segment_limit": (8, 40, 200, 1000, 5000)}

_SELDOM = 0.02

#: The kind of kernel that a decision acts on, if it acts on one.
_KERNELS = {"dot_form": "dot", "sum_form": "sum"}


def key_of(decision: str, site: str) -> str:
    return decision if site == "program" else f"{decision}@{site}"


def is_of_schedule(key: str) -> bool:
    return any(decision_of(key) == x.name for x in SCHEDULE_DECISIONS)


def sites_of(record: Record, base: Config, *, is_fused: bool = False) -> dict[str, Site]:
    """A decision with many sites is no likelier to pay than one with a few.

    If the program `is_fused`, its work is all in kernels of ours, and steering XLA seldom pays.
    """
    alike: dict[object, list[str]] = defaultdict(list)
    likeness = {key_of(*at): _likeness(x, base) for at, x in record.decisions.items()}
    totals: dict[str, float] = defaultdict(float)
    for (name, site), chosen in record.decisions.items():
        twins = alike[likeness[key_of(name, site)]]
        totals[name] += chosen.weight * (len(chosen.choices) > 1 and not twins)
        twins.append(key_of(name, site))
    sites = {}
    for (name, site), chosen in record.decisions.items():
        decision, key, source = chosen.decision, key_of(name, site), chosen.source
        twins = alike[likeness[key]]
        weight = decision.prior * min(1, chosen.weight * len(twins)) / max(1, totals[name]) ** 0.5
        if is_fused and decision.group != "coarsening" and not is_of_schedule(key):
            weight *= _SELDOM
        sites[key] = Site(
            decision.group,
            chosen.default,
            chosen.choices,
            weight,
            key_of(name, former) if (former := former_name(site)) else None,
            tuple(twins),
            f"{short_name(source.file)}:{source.line}" if source else "",
            {"share": chosen.weight, **_traits(chosen.at), **chosen.traits},
            dict(chosen.estimates),
            _kernels(chosen),
            is_of_schedule(key) and target.current().platform == "cpu",
        )
    for name, choices in SETTINGS.items() if record.segments else ():
        sites[name] = Site("coarsening", int(getattr(base, name)), choices, 0.7)
    return sites


def _likeness(chosen: Chosen, base: Config) -> object:
    """Equal at sites that do the same to the same shapes, as those of repeated layers do."""
    op, name = chosen.at, chosen.decision.name
    if op is None or name == TILE.name or chosen.set_by in base.decisions:
        return name, chosen.site
    inside = [x.kind for region in op.regions for x in region.walk()]
    origins = [x.op and x.op.kind for x in op.args] if is_elementwise(op) else []
    types = [x.type for x in (*op.args, *op.results)]
    own = chosen.default, chosen.choices, f"{chosen.weight:.2g}", chosen.traits
    return repr((name, op.kind, op.params.get("dims"), inside, origins, types, own))


def _traits(op: Op | None) -> dict[str, float]:
    if op is None:
        return {}
    traits: dict[str, float] = {"size": largest_size(op), "cost": definition(op).cost}
    if isinstance(op, Loop):
        inside = list(op.body.walk())
        return traits | {
            "trips": estimate.trip_count(op),
            "state": sum(carry.entry.size for carry in op.carries),
            "operations": len(inside),
            "widest": max(map(largest_size, inside), default=1),
            "products": sum(x.kind == "dot" for x in inside),
            "inner loops": sum(isinstance(x, Loop) for x in inside),
        }
    shape = max((x.shape for x in (*op.args, *op.results)), key=math.prod, default=())
    return traits | {
        "last": next((n for n in shape[::-1] if n > 1), 1),
        "rank": len(shape),
        "result": op.results[0].size if op.results else 0,
    }


def _kernels(chosen: Chosen) -> tuple[str | None, float] | None:
    decision = chosen.decision
    if chosen.at is None or decision.site not in ("axis", "edge", "value"):
        return None
    return _KERNELS.get(decision.name), chosen.traits.get("largest") or largest_size(chosen.at)
