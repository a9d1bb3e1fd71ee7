"""Reads a dataset's rows from folders and manifest files, without torch."""
