"""A program's limit as columns of the log, and in words."""

from workbench.api.subject import Executable
from workbench.diagnostics.roofline.limit import Limit, limit_of
from workbench.diagnostics.tables import Row, duration, percent

_PARTS = {
    "arithmetic": "arithmetic",
    "traffic": "memory traffic",
    "chain": "longest chain of dependent operations",
}


def limit_columns(executable: Executable, seconds: float) -> Row:
    """For an executable that took `seconds`. There are none if it has no limit."""
    limit = limit_of(executable, seconds)
    return {} if limit is None else limit_parts(limit) | {"share_of_limit": limit.seconds / seconds}


def limit_parts(limit: Limit) -> Row:
    return {f"{name}_s": took for name, took in limit.parts.items()} | {
        "limit_s": limit.seconds,
        "limited_by": limit.limited_by,
        "limit_omits": ", ".join(limit.omitted) or None,
    }


def limit_in(row: Row) -> Limit:
    omitted = tuple(row["limit_omits"].split(", ")) if row["limit_omits"] else ()
    return Limit(row["arithmetic_s"], row["traffic_s"], row["chain_s"], omitted)


def limit_in_words(name: str, limit: Limit, share: float) -> str:
    parts = sorted(limit.parts.items(), key=lambda part: -part[1])
    first, second, third = ((part, round(took, 9)) for part, took in parts)
    return (
        f"{name} runs at {percent(share)} of this machine's limit for it. "
        f"Its {_PARTS[first[0]]} needs at least {duration(first[1])}, "
        f"its {_PARTS[second[0]]} {duration(second[1])}, "
        f"and its {_PARTS[third[0]]} {duration(third[1])}. {caveats(limit, share)}"
    ).strip()


def caveats(limit: Limit, share: float) -> str:
    omitted = f"The limit leaves out {', '.join(limit.omitted)}, so the true share may be higher. "
    excess = "A share over 100% means that the machine was busy while its rates were measured, "
    excess += "or that XLA avoids some of the work."
    return (omitted * bool(limit.omitted) + excess * (share > 1)).strip()
