"""The kernel's side of the widgets that the extension draws."""

import ipywidgets
from traitlets import Bool, Float, Int, Unicode


class _Drawn(ipywidgets.DOMWidget):
    _model_module = Unicode("phi-workbench").tag(sync=True)
    _view_module = Unicode("phi-workbench").tag(sync=True)
    _model_module_version = Unicode("^1.0.0").tag(sync=True)
    _view_module_version = Unicode("^1.0.0").tag(sync=True)


class Views(_Drawn):
    _model_name = Unicode("ViewsModel").tag(sync=True)
    _view_name = Unicode("ViewsView").tag(sync=True)
    #: The trace, as JSON.
    trace = Unicode().tag(sync=True)
    #: The trace is of an earlier config, or lacks the parts that take long to make.
    is_stale = Bool(True).tag(sync=True)
    is_partial = Bool(True).tag(sync=True)
    #: It goes up when the log has new rows.
    measurements = Int().tag(sync=True)
    #: The panels follow the workbench of a notebook that was used last.
    used_at = Float().tag(sync=True)


class Figure(_Drawn):
    """plotly's own widget would send its 5 MB of script through the kernel."""

    _model_name = Unicode("FigureModel").tag(sync=True)
    _view_name = Unicode("FigureView").tag(sync=True)
    figure = Unicode().tag(sync=True)


class CopyButton(_Drawn):
    _model_name = Unicode("CopyModel").tag(sync=True)
    _view_name = Unicode("CopyView").tag(sync=True)
    description = Unicode().tag(sync=True)
    text = Unicode().tag(sync=True)
