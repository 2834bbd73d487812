"""One run at a time for each thread.

Without a lock, a double click that reaches two workers makes both read the paused checkpoint, and
both pay. So a run takes its thread's lock before its first read, and keeps the lock until after its
last write. The lock has two layers:

1. A table inside the process (`lease.py`). It is asked first, because a Postgres session or a file
   descriptor would grant the same lock twice to its own process.
2. A `Lock` that other processes see: a Postgres advisory lock, a byte of a file beside a SQLite
   database, or the user's own lock. Each of these ends when its process dies. A store with none of
   them gets claims.

For example, two workers get the same click for thread "order-7" on Postgres:

    worker A                                  worker B
    lease.take(): advisory lock granted       lease.take(): refused
    stores the answer's record                reads the thread, and finds its own answer there
    runs `pay`, stores the checkpoint         raises StaleResumeError("repeat"), without waiting
    lease.release()

Had B brought an answer to another question, it would have kept trying until A was done, and then
read the thread as A left it.

base         what a lock is; the locks for a store in memory and for the user's own
lease        which lock a run takes, its hold on the thread, and the wait
locked_work  other work under the lock, such as an edit or a deletion
worker       the background thread on which a lock's I/O is done
claim_lock   rows in the store that stand in for a lock, where there is none
sqlite       the file lock
postgres     advisory locks
"""
