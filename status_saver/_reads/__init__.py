"""The reads from the inner saver that runs, edits and queries share.

through_saver  one checkpoint at a time, with the saver's own methods
in_bulk        many checkpoints in one query, on Postgres
listing        a listing for the app, without what we add to the store
without_state  a long thread's questions and answers alone, on SQLite and Postgres
"""
