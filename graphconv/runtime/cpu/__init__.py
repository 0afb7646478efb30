"""The CPU executor: threads, their memory, and the BLAS that they share."""
