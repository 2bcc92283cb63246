"""The job format: from a file to a checked plan, and from an op's literals to its arguments."""
