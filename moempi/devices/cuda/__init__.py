"""CUDA kernels and their launches. Private: import public names from ``moempi``."""
