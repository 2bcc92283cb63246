"""One module for each program that can run a model."""
