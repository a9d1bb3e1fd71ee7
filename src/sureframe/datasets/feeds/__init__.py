"""What a loader runs: decoding ahead, collating, and keeping the ranks in step."""
