"""One derivation in SymPy, from a function as it is written to a formula for its derivative.

It does not depend on which rewrites the compiler chooses, since those are chosen for speed.
"""
