"""``VideoStream``, and a loader's pass over one."""
