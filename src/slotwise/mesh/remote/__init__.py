"""The server's side of its workers: their slots as its models' capacity, and their machines for its ops."""
