"""`Job`, which runs one definition inside the calling program."""
