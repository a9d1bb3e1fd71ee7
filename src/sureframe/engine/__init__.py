"""The caller's side, without torch: the scheduler, its workers, routing and the backends' health."""
