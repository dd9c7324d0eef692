"""Groups, collectives and transports. Private: import public names from ``moempi``."""
