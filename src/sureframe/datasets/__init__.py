"""``VideoDataset`` and ``VideoLoader``."""
