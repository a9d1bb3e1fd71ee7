"""A dataset's rows: packed, chosen and saved."""
