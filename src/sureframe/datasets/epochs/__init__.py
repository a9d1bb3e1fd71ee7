"""Which rows each rank takes in an epoch, what becomes of bad ones, and the state that resumes it."""
