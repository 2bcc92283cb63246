"""The program on a worker: it joins a server, and runs the model calls and ops that it is sent."""
