"""All the SQL of the package, for SQLite and Postgres.

database        how the two databases differ, and how a query goes through the saver's connection
grouping        several of a run's writes in one transaction
saver_tables    queries on the tables of the saver
deletions       the rows that `prune` and `purge` delete
index_schema    creates, drops and finds the index
index_tables    queries on the tables of the index, whose rows are in `index_rows`
advisory_locks  the queries of the Postgres locks
"""
