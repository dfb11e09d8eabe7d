"""The names that the first release gave to sites, which its configs and stores hold.

Each is a digest of a part of the program at one size. So it cannot be translated when a file is
loaded, but only when a compilation meets that part.
"""

import hashlib
import re
from collections.abc import Iterable

from workbench.compiler.ir.fingerprint import structural_digest
from workbench.compiler.ir.nodes import Op, Region
from workbench.compiler.ir.sites import Operations, Site
from workbench.compiler.ir.table import is_slow
from workbench.compiler.passes.codegen.partitions import Fusion
from workbench.compiler.passes.schedule.axes import Axis, AxisAmong


def former_name(site: str) -> str | None:
    match site.subject if isinstance(site, Site) else None:
        case Operations(prefix, ops, size):
            return structural_digest(prefix, ops, size)
        case Fusion(kind, result_type):
            return f"kernel-{_digest(kind + result_type, 3)}"
        case AxisAmong(axis, axes, order):
            alike = (x for x in axes if _axis_stem(x) == _axis_stem(axis))
            ranked = sorted(alike, key=lambda x: _first_link(x, order))
            return f"{_axis_stem(axis)}-{[x is axis for x in ranked].index(True)}"
    return None


def _digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def _axis_stem(axis: Axis) -> str:
    kinds = sorted({op.kind for op in axis.links if is_slow(op)})
    return f"axis{axis.length}-{_digest(repr(kinds), 2)}"


def _first_link(axis: Axis, order: dict[Op, int]) -> tuple[int, int]:
    op = min(axis.links, key=order.__getitem__)
    return order[op], axis.links[op].result or 0


def has_former_loops(keys: Iterable[str]) -> bool:
    """Whether any of a config's keys may name a loop or a branch as the first release did."""
    return any(re.search(r"@.+-[0-9a-f]{6}$", key) for key in keys)


def take_subjects(region: Region, model: Region) -> None:
    """Give loops and branches the former names of those in `model`, as far as they pair off."""
    for op, like in zip(
        *((x for x in r.walk() if x.regions) for r in (region, model)), strict=False
    ):
        if op.kind != like.kind:
            break
        op.site = like.site
