"""Passes on straight-line code and branches, which make the value cheaper or safer."""
