"""One run: its state, its queue of writes, and the I/O that the core asks for."""
