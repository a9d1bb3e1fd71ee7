"""Jobs over a whole dataset: scan, report and prepare. None loads torch."""
