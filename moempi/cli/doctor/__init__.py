"""``moempi doctor``."""
