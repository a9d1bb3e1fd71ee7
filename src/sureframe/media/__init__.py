"""Sources, the frame index and its cache, the decode plan, and picture geometry and colour."""
