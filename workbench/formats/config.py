"""Reading the configs of earlier releases."""

from typing import Any

from workbench.compiler.passes import order
from workbench.compiler.rewrite.decisions import UNATTACHED
from workbench.compiler.rewrite.driver import USE_PASS
from workbench.formats import CONFIG_VERSION

#: What a stored config may set, though it no longer exists. Each only steered XLA's code.
_RETIRED = frozenset(
    """block conv_form halo in_order in_place keep_sines lay_out_weights merge_products one_kernel
    rows_after share_neighbours spell_powers store_shared""".split()
)
_RETIRED_PASSES = frozenset(
    name.replace("_", " ")
    for name in """blocks convolutions halos in_order in_place late_rows merged_products neighbours
    shared_values sines spelt_powers weights""".split()
)
#: Versions 1 and 2 wrote this whether or not the user had set it.
_DEFAULT_SEGMENT_LIMIT = 1000


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Config`, from a JSON object of any version."""
    settings = dict(stored)
    if (version := settings.pop("version", CONFIG_VERSION)) not in range(1, CONFIG_VERSION + 1):
        raise ValueError(
            f"the config has format version {version!r}, "
            f"and this release reads versions up to {CONFIG_VERSION}"
        )
    if version < 3 and settings.get("segment_limit") == _DEFAULT_SEGMENT_LIMIT:
        del settings["segment_limit"]
    return settings


def is_retired(key: str) -> bool:
    """Whether a key sets a decision that is gone, and whose name no user's pass has taken."""
    name, _, site = str(key).partition("@")
    if name == USE_PASS.name:
        return site in _RETIRED_PASSES and site not in order.current().by_name
    return name in _RETIRED and name not in order.current().decisions and name not in UNATTACHED
