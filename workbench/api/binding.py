"""`bind`: a function with its data fixed."""
from functools import partial
from workbench.api.transforms import coarsen
def bind(f, /, **data):
    return partial(f, **data)
