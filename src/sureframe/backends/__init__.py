"""The backends, which decode a plan. They hold no policy, and import torch and DALI only when they decode."""

from sureframe.backends.protocol import Backend, Picture
from sureframe.backends.pyav import PyAV

__all__ = ["Backend", "Picture", "PyAV"]
