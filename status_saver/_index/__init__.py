"""The optional index: tables of ours beside those of a SQLite or Postgres saver.

No run knows about the index. It works in three parts:

1. Triggers on the saver's tables append each write to a change log, with the bytes of any question
   or record. They commit with the write, and so they also see unwrapped workers.
2. Readers catch up (`catch_up.py`). A reader folds the log's rows into events (`feed.py`), and
   loads the logged threads to update the tables of unfinished threads and listed questions.
3. A listing takes its candidates from those tables and from the log, and checks each
   one against the store. An index that is behind is therefore slower, but never wrong.

The tables and their queries are in `_sql/index_schema.py` and `_sql/index_tables.py`.
"""
