"""Tracing a NaN or an infinity back to the line where it arises."""
