"""A profile or a NaN in words, and as the data that the Overview shows beside a trace."""

import linecache
import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from workbench.compiler.ir.nodes import Source
from workbench.compiler.ir.table import Cost, definition
from workbench.diagnostics.nans.finding import Origin
from workbench.diagnostics.profile.profiling import Profile, Timed, limit_sentence
from workbench.diagnostics.profile.shares import Sample
from workbench.diagnostics.tables import Row, Table, duration, memory, records, times
from workbench.diagnostics.trace.document import sources_of
from workbench.diagnostics.trace.loops import OwnLoop, own_loops

#: A ratio between this and its inverse is no clear gain or loss; nor is a share below the next.
_SAME, _LARGE_SHARE = 0.9, 0.25
#: A call costs about this much, whatever it does.
_TINY_SECONDS = 50e-6
#: A verdict names so many sample sites, of those with at least this share.
_MOST_SITES, _SMALL_SHARE = 5, 0.01


def verdict(name: str, profile: Profile) -> str:
    ours, theirs, ratio = profile.ours, profile.theirs, profile.speedup
    took = f"The gradient of {name} takes {duration(ours.seconds)}"
    if theirs is None or ratio is None:
        took += f" ({profile.why_alone})"
    elif _SAME <= ratio.median <= 1 / _SAME:
        took += f", about as long as JAX's {duration(theirs.seconds)}"
    else:
        gain = max(ratio.median, 1 / ratio.median)
        way = "faster" if ratio.median > 1 else "slower"
        took += f", {times(gain)} {way} than JAX's {duration(theirs.seconds)}"
    if (slowest := _slowest(ours)) is None:
        return f"{took}."
    source, row = slowest
    files = {x.place.source.file for x in ours.samples}
    place = f"line {source.line}" + f" of {os.path.basename(source.file)}" * (len(files) > 1)
    took += f", and {'about ' * row['is_estimate']}{row['share']:.0%} of that is on {place}."
    sites = [f"{name} has {x:.0%}" for name, x in profile.by_site().items() if x >= _SMALL_SHARE]
    return took + f" By sample site, {'; '.join(sites[:_MOST_SITES])}." * bool(sites)


def _slowest(timed: Timed) -> tuple[Source, dict[str, Any]] | None:
    return max(timed.by_line().items(), key=lambda item: item[1]["seconds"], default=None)


def advice(profile: Profile) -> str | None:
    """What to try, if there is little gain."""
    ratio, compilation, slowest = profile.speedup, profile.compilation, _slowest(profile.ours)
    if compilation is None or slowest is None or (ratio and ratio.median > 1.3):
        return None
    if profile.ours.seconds < _TINY_SECONDS:
        return (
            "At this size, most of the time is that of any call. Batch several calls with vmap, or "
            "compile the whole step around it with wb.jit."
        )
    if ratio and ratio.median < _SAME:
        return "A default is wrong for this program. Tune finds better ones, or turn coarsen off."
    source, row = slowest
    # A model's data are bound already.
    binding = " If its data never change, wb.bind may summarise them." * (profile.sites is None)
    ops = [op for _, body in compilation.record.stages[:1] for op in body.walk()]
    is_library = any(
        x.source == source and definition(x).cost >= Cost.MULTIPLY_ADD for x in ops if not x.regions
    )
    is_library &= not any(x.source == source and x.kind == "loop" for x in ops)
    if is_library and row["share"] > _LARGE_SHARE:
        return (
            f"Line {source.line} is a product or a factorisation, which a library already does "
            "well. Smaller matrices or float32 would help most." + binding
        )
    if not own_loops(compilation.record):
        tuning = "Tune searches the layout, fusion and tiles of its arrays."
        return f"It has no loop to rewrite. {tuning}{binding}"
    return None


def as_table(name: str, profile: Profile) -> Table:
    """The lines that take a thousandth of the time, or more."""

    def cells(row: Row, prefix: str) -> list[str]:
        share = "≈" * bool(row[f"{prefix}is_estimate"]) + f"{row[f'{prefix}share']:.1%}"
        sweeps = (duration(row[f"{prefix}{x}_s"]) for x in ("forward", "backward"))
        return [share, *sweeps, memory(row[f"{prefix}tape_bytes"] or None)]

    sides = {"": "ours", "jax_": "JAX"} if profile.theirs else {"": "ours"}
    rows = [
        [
            f"{os.path.basename(row['file'])}:{row['line']}",
            textwrap.shorten(row["text"], 44, placeholder="…"),
            *(cell for prefix in sides for cell in cells(row, prefix)),
        ]
        for row in records(profile.frame())
        if max(row[f"{prefix}share"] for prefix in sides) >= 0.001
    ]
    header = (x for side in sides.values() for x in (side, "forward", "backward", "tape"))
    notes = [
        verdict(name, profile),
        limit_sentence(profile.limit),
        advice(profile),
        "≈ marks an estimated part of a measured whole.",
    ]
    return Table(["line", "source", *header], rows, 2, list(filter(None, notes)))


def findings(name: str, profile: Profile, nans: tuple[Origin | None, Origin | None]) -> Any:
    """A line of the trace is named by its position in `sources`, and a loop by its own."""
    assert profile.compilation is not None
    sources, loops = sources_of(profile.compilation), own_loops(profile.compilation.record)
    sides = [profile.ours, profile.theirs]
    lines = [timed.by_line() if timed else {} for timed in sides]

    def placed(source: Source) -> dict[str, Any]:
        return {
            "source": sources.position(source),
            "place": f"{os.path.basename(source.file)}, line {source.line}",
            "text": linecache.getline(*source).strip(),
        }

    def of_loop(timed: Timed | None, loop: OwnLoop) -> dict[str, Any] | None:
        if timed is None:
            return None
        twins = Counter(x.source for x in loops)[loop.source]
        own = [x for x in timed.samples if _is_in(x, loop)]
        own += [x._replace(seconds=x.seconds / twins) for x in timed.samples if _is_at(x, loop)]
        return _shown(timed.summed(own, timed.tapes[loop.source] // twins if loop.source else 0))

    origin = nans[0] or nans[1]
    return {
        "verdict": verdict(name, profile),
        "advice": advice(profile),
        "lines": [
            placed(x) | {"ours": _shown(lines[0].get(x)), "jax": _shown(lines[1].get(x))}
            for x in sorted({*lines[0], *lines[1]})
        ],
        "loops": [{"ours": of_loop(sides[0], x), "jax": of_loop(sides[1], x)} for x in loops],
        "nan": origin
        and placed(Source(origin.file, origin.line))
        | {"heading": _heading(origin, is_ours=nans[0] is not None), "what": origin.what},
    }


def _is_at(sample: Sample, loop: OwnLoop) -> bool:
    return sample.place.source == loop.source


def _is_in(sample: Sample, loop: OwnLoop) -> bool:
    source, around = sample.place
    is_here = source not in loop.shared or loop.source in around
    return source in loop.lines and source != loop.source and is_here


def _shown(row: dict[str, Any] | None) -> dict[str, Any] | None:
    if row is None:
        return None
    parts: Sequence[str] = [duration(row[key]) for key in ("seconds", "forward_s", "backward_s")]
    return {
        "share": row["share"],
        "forward": row["forward_s"] / (row["seconds"] or 1),
        "time": parts[0],
        "detail": f"{parts[1]} forward and {parts[2]} backward",
        "isEstimate": row["is_estimate"],
        "tape": memory(row["tape_bytes"]) if row["tape_bytes"] else None,
    }


def _heading(origin: Origin, *, is_ours: bool) -> str:
    when = "" if origin.iteration is None else f", in iteration {origin.iteration}"
    whose = "The result is not finite." if is_ours else "JAX's result is not finite, but ours is."
    return f"{whose} The trouble starts in the {origin.phase} on line {origin.line}{when}."
