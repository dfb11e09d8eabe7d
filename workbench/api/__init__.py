"""The functions that users call to compile: `grad`, `coarsen` and `explain`."""
