"""CUDA sources, compiled at run time by NVRTC. Imported as `graphconv.cuda_kernels`."""
