"""Reading what XLA made of a program: its optimised HLO, and the times of its kernels."""
