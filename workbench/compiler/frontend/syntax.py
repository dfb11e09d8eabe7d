"""Parsing Python where other threads may be parsing too, as a notebook's cells are."""

import ast
import gc


def parse(text: str) -> ast.Module:
    """Python 3.11 raises SystemError if a garbage collection lets another thread parse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(text)
    finally:
        if was_enabled:
            gc.enable()
