"""Keeping plots in a notebook that is run to be converted, as by `nbconvert --execute`.

plotly sends a notebook only the figure's data, which needs JupyterLab to be drawn. Its other way
adds all of plotly.js to the notebook, which is too much for one that someone is working in.
"""

import plotly.io
from IPython.core.getipython import get_ipython


def keep_plots() -> None:
    """Call this before a plotly figure of your own. Those of `workbench.plots` need no call."""
    kernel = getattr(get_ipython(), "kernel", None)
    # A program that runs a notebook says that nobody is there to answer `input`.
    is_batch = (
        kernel is not None and kernel.get_parent().get("content", {}).get("allow_stdin") is False
    )
    if is_batch and plotly.io.renderers.default == "plotly_mimetype":
        plotly.io.renderers.default = "plotly_mimetype+notebook"
