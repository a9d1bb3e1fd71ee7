"""The ledger of bad files."""
