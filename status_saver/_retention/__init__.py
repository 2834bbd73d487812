"""`prune` shrinks threads, `purge` deletes finished ones, and `purge_events` shortens the feed."""
