"""Layout, fusion and tiling of the whole computation, once it is differentiated."""
