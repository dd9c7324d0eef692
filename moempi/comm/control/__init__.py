"""How ranks agree, find out what went wrong, and stop."""
