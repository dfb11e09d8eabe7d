"""Taking a derivative away: as SymPy and LaTeX, or as a module that needs only JAX."""
