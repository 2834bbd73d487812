"""One run: it receives the events of LangGraph's loops, asks the pure rules, and does the I/O.

start        the first read: take the lock, and load what the rules need
admission    whether the run may go ahead, and with which answers
run          what the graphs of a run share; its docstring follows one resume from start to end
graph        the events of one graph, top-level or subgraph
answering    a task's calls of `interrupt()`, and `get_answer`
tool_calls   each call of a `ToolNode` runs once
reviews      a reviewer's decision binds its tool call
shown        which questions the caller's last run returned
retries      retry policies around `@task`s and subgraphs
write_queue  the order in which LangGraph's writes and our records reach the saver
run_lock     when the run releases the thread's lock
"""
