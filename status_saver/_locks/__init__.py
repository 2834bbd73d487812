"""Runs of one thread take turns: first within the process, then by a lock that other workers see.

turns      one run's turn: the table of this process, and the thread that looks after it
choose     which lock a saver's runs take
lock       what a lock is, and a user's own
file       SQLite's
postgres   which of Postgres's: `on_connection`, or `beside_pool`
by_uri     `PostgresLock`
session    the connection of our own that the last two use, driven through a `link`
worker     the thread on which a lock's I/O is done
"""
