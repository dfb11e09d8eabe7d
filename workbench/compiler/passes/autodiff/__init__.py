"""Passes that splice in derivatives, and prepare them for XLA, before JAX transposes them."""
