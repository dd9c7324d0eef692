"""The expert-parallel layer. Private: import public names from ``moempi``."""
