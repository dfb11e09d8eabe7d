"""The compiler: analyses of the IR, and the back ends that generate code from it."""
