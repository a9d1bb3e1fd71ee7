"""Jobs over a whole dataset: ``scan`` and ``prepare``. Neither loads torch."""
