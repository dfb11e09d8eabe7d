"""From a region of the tensor IR to the kernel IR: loops, loads, stores and vector arithmetic.

decompose, pairs    rewrite what has no element function in terms of what has
chunks              cut a batch into chunks that each run forward and back on one thread
tiling, lanes       do the same for straight-line code on large arrays
prepare             form fused multiply-adds and contractions
plan                decide which arrays are stored, and which share a loop nest
emitter             emit each step of the plan, with `elements`, `nests` and `reductions`
memory              drop dead code, and place the buffers in scratch memory
lower               run those from `prepare` on, for a whole kernel
"""
