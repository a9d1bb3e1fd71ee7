"""Plans which packets to decode, and decodes them with FFmpeg."""
