"""Timing, comparisons and the benchmark."""
