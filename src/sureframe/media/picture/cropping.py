"""Crops a frame without copying it: as a container states, which a decoder doesn't, or to a random crop's region."""

from __future__ import annotations

import functools
import threading
from typing import NamedTuple

import av
import av.filter

_MOST_GRAPHS = 32
"""Views of one frame take turns, each with its own region."""
_local = threading.local()


class Cropping(NamedTuple):
    whole: tuple[int, int]
    """The height and width of the frames to which it applies."""
    top: int
    left: int
    height: int
    width: int

    def applies_to(self, frame: av.VideoFrame) -> bool:
        """False if it is impossible, removes nothing, or repeats what the codec has already cropped."""
        fits = 0 <= self.top <= frame.height - self.height and 0 <= self.left <= frame.width - self.width
        removes_some = min(self.height, self.width) > 0 and (self.height, self.width) != self.whole
        return (frame.height, frame.width) == self.whole and fits and removes_some


def cropped(frame: av.VideoFrame, cropping: Cropping | None) -> av.VideoFrame:
    if cropping is None or not cropping.applies_to(frame):
        return frame
    if not hasattr(_local, "graphs"):
        _local.graphs = functools.lru_cache(_MOST_GRAPHS)(_graph)
    graph = _local.graphs(cropping, frame.format.name)
    graph.push(frame)
    part: av.VideoFrame = graph.pull()
    part.colorspace = frame.colorspace
    part.color_range = frame.color_range
    return part


def _graph(cropping: Cropping, layout: str) -> av.filter.Graph:
    height, width = cropping.whole
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add("buffer", f"video_size={width}x{height}:pix_fmt={layout}:time_base=1/1000")
    crop = graph.add("crop", f"{cropping.width}:{cropping.height}:{cropping.left}:{cropping.top}:exact=1")
    graph.link_nodes(source, crop, graph.add("buffersink")).configure()
    return graph
