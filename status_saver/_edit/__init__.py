"""Changing a thread without running it: `update_state` and `cancel`.

Neither rewrites history. Each stores one new checkpoint.
"""
