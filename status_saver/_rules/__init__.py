"""What is true and what to do, from plain values. No saver, loop, clock or lock is in reach."""
