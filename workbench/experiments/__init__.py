"""Timing, comparisons, the benchmark, and the log of them all."""
