"""Numba kernels. Private: import public names from ``moempi``."""
