"""Derivatives as SymPy expressions and as LaTeX."""
