"""The nodes' CPU implementations. Numba is imported only when one of them first runs."""
