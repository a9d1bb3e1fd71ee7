"""decord's errors."""


class DECORDError(Exception):
    """A video has no stream to decode, or a frame can't be read."""


class DECORDLimitReachedError(Exception):
    """A reader has met more damaged frames than its ``fault_tol`` allows."""
