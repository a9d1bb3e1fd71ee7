"""Geometry, colour conversion and scaling of one decoded frame."""
