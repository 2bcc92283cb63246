"""The HTTP server: a frame, and one route module per part."""
