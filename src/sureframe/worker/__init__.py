"""The code that runs in a worker process, or in the caller's process with ``isolate=False``."""
