"""Manifests, VideoDataset and VideoLoader."""
