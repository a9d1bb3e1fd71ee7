"""Keys and names of sources, without their secrets."""
