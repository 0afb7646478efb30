"""The CUDA executor. Only `compiler` can be imported without a GPU."""
