"""From a JAX function to the IR."""
