"""Which pass each step of the search changes."""

from collections.abc import Callable, Sequence

#: From the passes, the step's number and the share of the budget spent, to a place among them.
Schedule = Callable[[Sequence[str], int, float], int]


def _sequential(groups: Sequence[str], step: int, progress: float) -> int:
    """AA..BB..: each pass has an equal share of the budget, and is never returned to."""
    return min(int(progress * len(groups)), len(groups) - 1)


def _joint(groups: Sequence[str], step: int, progress: float) -> int:
    """ABAB..: every pass sees the latest choices of the others."""
    return step % len(groups)


def _mixed(groups: Sequence[str], step: int, progress: float) -> int:
    """Joint for the first half of the budget, then sequential."""
    if progress < 0.5:
        return _joint(groups, step, progress)
    return _sequential(groups, step, 2 * progress - 1)


SCHEDULES: dict[str, Schedule] = {"sequential": _sequential, "joint": _joint, "mixed": _mixed}
