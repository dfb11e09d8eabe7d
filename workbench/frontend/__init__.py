"""From a JAX function to the IR."""

import os

from workbench import compat

# An opaque operation is applied from here, and belongs to the line of generated code that calls it.
compat.hide_from_source_lines(os.path.dirname(__file__))
