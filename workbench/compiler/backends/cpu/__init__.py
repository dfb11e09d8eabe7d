"""The CPU back end: kernel IR as LLVM, compiled in the process and called through XLA's FFI."""
