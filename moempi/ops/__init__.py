"""One rank's operators, written once for every device. Private: import from ``moempi``."""
