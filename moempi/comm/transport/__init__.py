"""The ways in which rows move, and the choice among them."""
