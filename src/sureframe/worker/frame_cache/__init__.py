"""Keeps decoded results on disk, for requests that will be made again."""
