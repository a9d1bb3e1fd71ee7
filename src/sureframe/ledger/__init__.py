"""The ledger of bad files, and recording into it."""
