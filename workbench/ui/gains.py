"""What single decisions have been measured to be worth."""

from collections.abc import Mapping
from typing import Any

from workbench.tuning import Tuned


class Gains:
    """Of one program on one device."""

    def __init__(self) -> None:
        #: The speedup over JAX of each set of settings that has been timed.
        self._speedups: dict[frozenset[tuple[str, Any]], float] = {}
        #: For a key and a choice, how much quicker the search's winner is with it than without.
        self._worth: dict[tuple[str, Any], float] = {}

    def add(self, settings: Mapping[str, Any], speedup: float) -> None:
        self._speedups[frozenset(settings.items())] = speedup

    def add_search(self, tuned: Tuned) -> None:
        for row in tuned.worth.itertuples():
            self._worth |= {(key, row.choice): row.worth for key in row.keys}

    def between(
        self, settings: Mapping[str, Any], key: str, own: Any, plain: Any, default: Any
    ) -> float | None:
        """How much quicker the whole gradient is with `own` than with `plain`, all else equal."""
        others = {x for x in settings.items() if x[0] != key}

        def timed(choice: Any) -> float | None:
            explicit = self._speedups.get(frozenset({*others, (key, choice)}))
            return explicit or (
                self._speedups.get(frozenset(others)) if choice == default else None
            )

        def searched(choice: Any) -> float | None:
            return 1.0 if choice == default else self._worth.get((key, choice))

        for speed in (timed, searched) if own != plain else ():
            if (a := speed(own)) and (b := speed(plain)):
                return a / b
        return None
