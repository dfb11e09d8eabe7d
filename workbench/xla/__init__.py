"""Passes that keep the mathematics and change only how XLA is asked to compute it."""
