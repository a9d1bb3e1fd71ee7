"""Tells a still picture from a video."""

STILL_IMAGE = "the file is a still image"
"""How every release starts the verdict on a picture that was read without ``images=True``."""
