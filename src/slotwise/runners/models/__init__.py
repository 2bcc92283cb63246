"""Model files: reading, finding, downloading and converting them."""
