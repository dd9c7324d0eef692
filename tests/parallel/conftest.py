from tests.ranks import group, groups

__all__ = ["group", "groups"]
