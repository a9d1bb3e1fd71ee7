"""The ``sureframe`` command."""
