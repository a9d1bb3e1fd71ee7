"""Names the code that made a cache's entry, so that no entry outlives an upgrade."""

import av

from sureframe.version import __version__

# One version of PyAV may be linked to any FFmpeg, which may split packets or convert pixels differently.
BUILD = (
    f"sureframe {__version__}, av {av.__version__}, ffmpeg {av.ffmpeg_version_info}, {av.library_versions}"
)
