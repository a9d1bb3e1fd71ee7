"""Chooses a backend and a worker for each read, from what has been learned of them."""
