"""Short names for pieces of a program that survive changes elsewhere, and a new process."""

import hashlib
from collections.abc import Iterator, Sequence

from workbench.ir.constants import foldable
from workbench.ir.nodes import Loop, Op, Opaque, Value


def fingerprint(prefix: str, ops: Sequence[Op], size: int = 3) -> str:
    """`prefix` and a digest of the structure of `ops`. Names and source lines do not count."""
    digest = hashlib.blake2b("\n".join(_describe(ops, {})).encode(), digest_size=size)
    return f"{prefix}-{digest.hexdigest()}"


def _describe(ops: Sequence[Op], numbers: dict[Value, int]) -> Iterator[str]:
    def name(value: Value) -> str:
        if foldable(value) and not value.shape:
            return f"{value.type}={value.const}"
        return f"{value.type}%{numbers.setdefault(value, len(numbers))}"

    for op in ops:
        what = op.primitive if isinstance(op, Opaque) else (op.kind, sorted(op.params.items()))
        trips = (op.length, op.reverse) if isinstance(op, Loop) else ""
        yield f"{what}{trips} {[name(value) for value in (*op.args, *op.results)]}"
        for region in op.regions:
            yield " ".join(map(name, region.params))
            yield from _describe(region.ops, numbers)
            yield " ".join(map(name, region.results))
