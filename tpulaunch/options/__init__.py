"""What the user asks for, from a command line, a notebook or a function call."""
