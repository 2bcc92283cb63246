"""What a job does next, as a pure function of its state, a command and the time."""
