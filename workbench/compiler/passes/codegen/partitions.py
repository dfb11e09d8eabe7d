"""Over how many threads each of XLA's CPU kernels is split. It is set in the optimised HLO."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from workbench.compiler.ir.sites import Site, digest
from workbench.compiler.rewrite import Context, Decision

PARTITIONS: Decision[int] = Decision(
    "partitions",
    "kernel",
    (0, 1, 2, 4, 8, 16, 32, 64),
    "Into how many parallel tasks the kernel is split, or 0 for XLA's own choice.",
    "tiling",
    0.3,
)

#: Only a kernel that XLA has split itself is known to be safe to split.
_KERNEL = re.compile(
    r"^\s*(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\w+\[(?P<shape>[\d,]+)\])\S* fusion\(.*"
    r'"outer_dimension_partitions":\[(?P<parts>"\d+"(?:,"\d+")*)\]',
    re.MULTILINE,
)


class Fusion(NamedTuple):
    """The subject of a kernel's site."""

    kind: str
    result_type: str


class Kernel(NamedTuple):
    name: str
    site: str
    match: re.Match[str]


def kernels_in(hlo: str) -> Iterator[Kernel]:
    seen = Counter[str]()
    for match in _KERNEL.finditer(hlo):
        kind, dtype = re.sub(r"[.\d]+$", "", match["name"]), match["type"].partition("[")[0]
        stem = f"{kind} {dtype} {match['shape'].count(',')}"
        site = Site(f"kernel-{digest(stem, seen[stem])}", Fusion(kind, match["type"]))
        yield Kernel(match["name"], site, match)
        seen[stem] += 1


def with_partitions(context: Context, hlo: str) -> str:
    pieces, done = [], 0
    for _, site, match in kernels_in(hlo):
        own = math.prod(map(int, re.findall(r"\d+", match["parts"])))
        most = min(int(match["shape"].partition(",")[0]), 4 * (os.cpu_count() or 1))
        choices = [n for n in PARTITIONS.choices if n != own and n <= most]
        count = context.decide(PARTITIONS, site, 0, choices=choices)
        if count:
            pieces += [hlo[done : match.start("parts")], f'"{count}"' * (count > 1)]
            done = match.end("parts")
    return "".join([*pieces, hlo[done:]])
