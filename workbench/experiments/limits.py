"""A program's limit as columns of the log."""

from workbench.api.subject import Executable
from workbench.experiments.columns import Row
from workbench.roofline.limit import Limit, limit_of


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
