"""The orchestrator: backend order, fault classes, retries and supervised workers."""
