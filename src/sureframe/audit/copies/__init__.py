"""Finds videos that are copies of each other, though they were encoded again."""
