"""The sound under a clip's frames."""
