"""Analyses that passes and back ends share."""
