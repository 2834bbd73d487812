"""Runs of one thread take turns: first within the process, then by the backend's own lock."""
