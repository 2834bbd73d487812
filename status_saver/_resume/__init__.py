"""Who gets which answer. Everything here is pure. Start reading at `rules.py`."""
