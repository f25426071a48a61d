"""Start a planned job, carry its output, stop it as one, and keep a record of it."""
