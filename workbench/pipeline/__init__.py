"""The order of the passes, their settings, their trace, and the functions that users call."""
