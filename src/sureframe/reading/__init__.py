"""The one path from a source and a request to frames, in the caller's process and without torch."""
