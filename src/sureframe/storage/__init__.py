"""Sources and their bytes: reading by range, retries and the redaction of credentials."""
