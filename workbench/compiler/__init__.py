"""The compiler: from a jaxpr, through the IR and its passes, to code for XLA and our kernels."""
