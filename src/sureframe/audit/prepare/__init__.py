"""``prepare``."""
