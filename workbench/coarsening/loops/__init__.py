"""Phi-calculus on loops: classifying their state, and choosing how each is differentiated."""
