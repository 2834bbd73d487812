"""What stored data means. Everything here is pure: plain values in, plain values out.

pending_writes  what one checkpoint's writes say about its tasks and questions; start reading here
step            those writes with their checkpoint and its tasks, and whether work is left
put_writes      what to store, so that the writes say the right thing
records, marks  what we store beside LangGraph's data, and inside it
claims, archive what we store in namespaces of our own
status, answers what the app is shown: statuses, questions, the audit trail and its keys
state_view      what `get_state` is shown
digest          whether two values are the same
repairs         undoes what some savers do to stored data
"""
