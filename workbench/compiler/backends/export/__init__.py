"""The value and gradient as a module that needs only JAX."""
