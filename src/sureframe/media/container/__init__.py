"""Demuxing: opening a container, reading its packets and its sample table."""
