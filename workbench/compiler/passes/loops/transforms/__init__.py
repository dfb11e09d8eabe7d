"""Transformations of loops, from which the passes and the strategies build their results."""
