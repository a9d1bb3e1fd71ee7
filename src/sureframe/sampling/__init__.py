"""Which frames: pure functions of timestamps, with no I/O and no FFmpeg."""
