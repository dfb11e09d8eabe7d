"""The least time that a compiled program could take on this machine.

The rates here are measured, so no package that makes the compiler's decisions may import this one.
"""
