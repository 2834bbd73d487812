"""All the SQL of the package, for SQLite and Postgres.

database        sends a query through the saver's own connection, sync or async
dialects        how the two databases, and their savers' tables, differ
saver_tables    queries on the tables of the saver
index_schema    the statements that create and drop the index
index_tables    queries on the tables of the index
advisory_locks  the queries of the Postgres locks
"""
