"""Postgres advisory locks. Only `by_uri` can be imported without psycopg.

probe             which of the next two a saver can use, if any
own_connection    a saver with one connection locks on that connection
pool_lock         a saver with a pool, or behind a pooler, locks on one extra connection
by_uri            `PostgresLock`: one extra connection to a server that the user names
lock_connection   that extra connection, and the thread that owns it
behind_pooler     the same connection behind a pooler, where it keeps a transaction open
raw_connection    queries with a deadline, sent directly through libpq
"""
