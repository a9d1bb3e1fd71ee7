"""A reader for each form of dataset, and what they share to make rows."""
