"""``scan``, ``prepare``, ``rebase`` and ``report``, and the runner that they share."""
