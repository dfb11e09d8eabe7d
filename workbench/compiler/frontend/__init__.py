"""From a JAX function to the IR."""

import os

from workbench import compat

# Converted control flow and opaque operations are applied from here, and have their callers' lines.
compat.hide_from_source_lines(os.path.dirname(__file__))
