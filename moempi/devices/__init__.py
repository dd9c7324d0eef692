"""The device interface and its implementations. Private: import public names from ``moempi``."""
