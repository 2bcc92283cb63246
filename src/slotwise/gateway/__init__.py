"""The inference APIs. Every call takes one path: a ticket, a lease, a runner, and OpenAI-shaped chunks."""
