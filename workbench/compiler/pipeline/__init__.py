"""From a jaxpr to an executable: running the passes, and handing the result to XLA."""
