"""Finding threads, from the store alone."""
