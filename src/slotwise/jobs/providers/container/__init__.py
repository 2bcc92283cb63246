"""Runs ops in containers, through the Engine API that Docker and Podman share."""
