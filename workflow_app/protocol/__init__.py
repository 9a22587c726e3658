"""The wire format and its rules. Nothing here does I/O or touches a model."""
