"""decord's control of FFmpeg's log."""

QUIET = -8
PANIC = 0
FATAL = CRITICAL = 8
ERROR = 16
WARNING = 24
INFO = 32
VERBOSE = 40
DEBUG = 48
TRACE = 56


def set_level(lvl: int = ERROR) -> None:
    """FFmpeg prints nothing here at any level. What sureframe has to say goes to the ``sureframe`` logger."""
