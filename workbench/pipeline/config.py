"""A pickle of a `Config` from the first release names this module."""

from workbench.config import Config

__all__ = ["Config"]
