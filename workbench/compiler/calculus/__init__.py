"""Phi-calculus on SymPy expressions: elevation, the rules, differentiation and lowering."""
