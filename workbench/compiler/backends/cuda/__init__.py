"""Kernels for NVIDIA's GPUs, in which each thread runs the loops of one member of a batch."""
