"""Kernel IR as LLVM IR: what the back ends for CPUs and for CUDA share."""
