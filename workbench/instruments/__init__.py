"""Instruments that point at the user's lines: where the time goes, and where a NaN comes from."""
