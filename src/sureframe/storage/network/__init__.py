"""Sources that are read by request: HTTP, S3 and other file systems."""
