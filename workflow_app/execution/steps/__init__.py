"""The step kinds. Each knows how it is sent and how its result is read back."""
