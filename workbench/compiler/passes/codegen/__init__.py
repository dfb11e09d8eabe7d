"""What is asked of XLA's own compiler: its options, and its kernels' partitions."""
