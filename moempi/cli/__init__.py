"""The command line. Private: import public names from ``moempi``."""
