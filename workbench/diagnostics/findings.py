"""A profile or a NaN in words, and as the data that the Overview shows beside a trace."""

import linecache
import textwrap
from collections import Counter
from typing import Any

from workbench.compiler.ir.names import cell_of, place_of
from workbench.compiler.ir.nodes import Source
from workbench.compiler.ir.table import Cost, definition
from workbench.diagnostics.nans.finding import Origin
from workbench.diagnostics.profile.profiling import Profile, Timed, limit_sentence
from workbench.diagnostics.profile.shares import Sample
from workbench.diagnostics.roofline.limit import limit_of
from workbench.diagnostics.tables import Row, Table, duration, memory, records, times
from workbench.diagnostics.trace.document import sources_of
from workbench.diagnostics.trace.loops import OwnLoop, own_loops
from workbench.diagnostics.trace.sources import short_name

#: A ratio between this and its inverse is no clear gain or loss; nor is a share below the next.
_SAME, _LARGE_SHARE = 0.9, 0.25
#: A call costs about this much, whatever it does.
_TINY_SECONDS = 50e-6
#: A verdict names so many sample sites, of those with at least this share.
_MOST_SITES, _SMALL_SHARE = 5, 0.01


def verdict(name: str, profile: Profile) -> str:
    ours, theirs = profile.ours, profile.theirs
    took = f"The gradient of {name} takes {duration(ours.seconds)}"
    if theirs is None:
        took += f" ({profile.why_alone})"
    elif _SAME <= (ratio := theirs.seconds / ours.seconds) <= 1 / _SAME:
        took += f", about as long as JAX's {duration(theirs.seconds)}"
    else:
        way = "faster" if ratio > 1 else "slower"
        took += f", {times(max(ratio, 1 / ratio))} {way} than JAX's {duration(theirs.seconds)}"
    took += f"{_largest_part(profile)}."
    sites = [f"{name} has {x:.0%}" for name, x in profile.by_site().items() if x >= _SMALL_SHARE]
    return took + f" By sample site, {'; '.join(sites[:_MOST_SITES])}." * bool(sites)


def _largest_part(profile: Profile) -> str:
    """A line's share, if that was measured; or else that of the lines which run as one."""
    ours, groups = profile.ours, dict[str, list[Sample]]()
    for x in ours.samples:
        groups.setdefault(x.group, []).append(x)
    by_line = [[x for x in ours.samples if x.place.source == own] for own in ours.by_line()]
    # A line comes first, so it wins a tie with its kernel.
    parts = [*by_line, *(own for group, own in groups.items() if group)]
    largest = max(parts, key=lambda own: round(ours.bounds(own)[0], 1), default=[])
    if (share := ours.bounds(largest)[0]) < _LARGE_SHARE or ours.seconds < _TINY_SECONDS:
        return ""
    first, *others = sorted({x.place.source for x in largest})
    has_files = len({x.place.source.file for x in ours.samples}) > 1
    file = f" of {short_name(first.file)}" * bool(has_files or cell_of(first.file))
    if not others:
        return f", and {share:.0%} of that is on line {first.line}{file}"
    last = max(x.line for x in (first, *others) if x.file == first.file)
    lines = f"lines {first.line} to {last}" if last > first.line else f"line {last}"
    more = " and others" * any(x.file != first.file for x in others)
    return f", and {share:.0%} of that is in one kernel, for {lines}{file}{more}"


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
    if not compilation.record.stages:
        return "It is not coarsened, so this is JAX's own gradient."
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
            f"{place_of(source).capitalize()} is a product or a factorisation, which a library "
            "already does well. Smaller matrices or float32 would help most." + binding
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
            f"{short_name(row['file'])}:{row['line']}",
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
    lines = sorted({x for timed in sides if timed for x in timed.by_line()})

    def placed(source: Source) -> dict[str, Any]:
        return {
            "source": sources.position(source),
            "place": f"{short_name(source.file)}, line {source.line}",
            "text": linecache.getline(*source).strip(),
        }

    def of_loop(timed: Timed | None, loop: OwnLoop) -> dict[str, Any] | None:
        if timed is None:
            return None
        twins = Counter(x.source for x in loops)[loop.source]
        own = [x for x in timed.samples if _is_in(x, loop)]
        own += [x._replace(seconds=x.seconds / twins) for x in timed.samples if _is_at(x, loop)]
        return _shown(timed, own, timed.tapes[loop.source] // twins if loop.source else 0)

    def of_line(timed: Timed | None, source: Source) -> dict[str, Any] | None:
        own = [x for x in timed.samples if x.place.source == source] if timed else []
        return _shown(timed, own, timed.tapes[source]) if timed and own else None

    origin = nans[0] or nans[1]
    return {
        "verdict": verdict(name, profile),
        "advice": advice(profile),
        "lines": [
            placed(x) | {"ours": of_line(sides[0], x), "jax": of_line(sides[1], x)} for x in lines
        ],
        "roofline": _roofline(profile),
        "loops": [{"ours": of_loop(sides[0], x), "jax": of_loop(sides[1], x)} for x in loops],
        "nan": origin
        and placed(Source(origin.file, origin.line))
        | {
            "heading": _heading(origin, is_ours=nans[0] is not None),
            "what": origin.what,
            "whose": origin.whose,
        },
    }


def _is_at(sample: Sample, loop: OwnLoop) -> bool:
    return sample.place.source == loop.source


def _is_in(sample: Sample, loop: OwnLoop) -> bool:
    source, around = sample.place
    is_here = source not in loop.shared or loop.source in around
    return source in loop.lines and source != loop.source and is_here


def _shown(timed: Timed, samples: list[Sample], tape: int) -> dict[str, Any]:
    """Where the measurements leave its share open, it is given as the most that it can be."""
    row, (least, most) = timed.summed(samples, tape), timed.bounds(samples)
    is_known = most - least <= max(_SMALL_SHARE, most * (1 - _SAME))
    sweeps = f"{duration(row['forward_s'])} forward and {duration(row['backward_s'])} backward"
    return {
        "share": row["share"] if is_known else min(most, 1),
        "isBound": not is_known,
        "time": duration(row["seconds"] if is_known else most * timed.seconds),
        "detail": sweeps if is_known and not row["is_estimate"] else None,
        "tape": memory(tape) if tape else None,
    }


def _roofline(profile: Profile) -> list[dict[str, Any]]:
    """For each gradient: its time, and those that its arithmetic, traffic and chain need."""
    sides = {"ours": (profile.executable, profile.ours), "JAX": (profile.by_jax, profile.theirs)}
    return [
        {"name": name, "seconds": timed.seconds, "time": duration(timed.seconds)} | limit.parts
        for name, (executable, timed) in sides.items()
        if executable and timed and (limit := limit_of(executable, timed.seconds))
    ]


def _heading(origin: Origin, *, is_ours: bool) -> str:
    whose = "The result is not finite." if is_ours else "JAX's result is not finite, but ours is."
    place = place_of(Source(origin.file, origin.line))
    return f"{whose} The trouble starts in the {origin.phase} on {place}{origin.when}."
