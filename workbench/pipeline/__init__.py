"""The order of the passes, their settings, the trace that they leave, and the functions users call."""
