"""Everything that reads a video's bytes: its container, headers, index, frames, pictures and audio."""
