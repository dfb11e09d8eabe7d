"""Passes over the sweeps that really run, after every derivative. They keep only values."""
