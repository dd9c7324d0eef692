"""``moempi run``."""
