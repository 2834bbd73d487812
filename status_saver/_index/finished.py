"""A condition with which Postgres passes over threads that are certainly finished.

A thread is certainly finished if its latest checkpoint has no pending writes, and no channel that
can schedule a task has a value. Postgres can see both: a checkpoint is JSON, and the other channel
values are rows of `checkpoint_blobs`. Any doubtful thread passes the condition, and is then loaded:
for example one with a join, or one whose empty list of Sends is encrypted.
"""

from .._names import BRANCH_PREFIX, JOIN_PREFIX, TASKS

# `h` has the `thread_id` and the `checkpoint_id` of a thread's latest checkpoint. The byte 0x90 is
# msgpack's empty list.
MAY_BE_UNFINISHED = f"""
    AND (
        (SELECT 1 FROM checkpoint_writes w WHERE w.thread_id = h.thread_id
         AND w.checkpoint_ns = '' AND w.checkpoint_id = h.checkpoint_id LIMIT 1) IS NOT NULL
        OR (
            SELECT c.checkpoint->>'v' <> '4' OR EXISTS (
                SELECT FROM jsonb_each_text(c.checkpoint->'channel_versions') v
                WHERE (v.key IN ('__start__', '{TASKS}') OR starts_with(v.key, '{BRANCH_PREFIX}')
                       OR starts_with(v.key, '{JOIN_PREFIX}'))
                AND (coalesce(c.checkpoint->'channel_values' ? v.key, false) OR (
                    SELECT b.type <> 'empty'
                        AND NOT (v.key = '{TASKS}' AND b.type = 'msgpack' AND b.blob = '\\x90')
                    FROM checkpoint_blobs b WHERE b.thread_id = c.thread_id
                    AND b.checkpoint_ns = '' AND b.channel = v.key AND b.version = v.value
                ))
            )
            FROM checkpoints c WHERE c.thread_id = h.thread_id AND c.checkpoint_ns = ''
            AND c.checkpoint_id = h.checkpoint_id
        )
    )
"""
