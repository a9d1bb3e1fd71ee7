"""The scheduler, its pools, and the worker processes."""
