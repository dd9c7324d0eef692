"""The public collectives, and transfers between two ranks."""
