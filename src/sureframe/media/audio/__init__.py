"""The audio under a clip's frames."""
