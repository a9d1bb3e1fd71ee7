"""Sources inside other files: members of archives, and Parquet cells."""
