"""``quarantine rebase``."""
