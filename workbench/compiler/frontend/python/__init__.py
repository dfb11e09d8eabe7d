"""Python's control flow on traced values, as JAX's.

`rewrite` turns each `if`, `while` and `for` of a user's function into a call that takes its blocks
as closures. On a static value that call does what Python does. On a traced one it traces each
block, finds what the block changed by comparing the `heap` before and after, and joins the outcomes
into the operands of a `lax.cond`, `lax.scan` or `lax.while_loop`.
"""

from workbench.compiler.frontend.python.session import ConversionError
from workbench.compiler.frontend.python.tracing import as_argument, with_control_flow

__all__ = ["ConversionError", "as_argument", "with_control_flow"]
