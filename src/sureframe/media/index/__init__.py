"""Numbers a video's frames, and caches the result."""
