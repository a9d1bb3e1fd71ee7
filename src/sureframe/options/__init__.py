"""Every option: its default, its check, and the form that the engine uses."""
