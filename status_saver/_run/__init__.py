"""One run: it receives the events of LangGraph's loops, asks the pure rules, and does the I/O.

run             what the graphs of a run share; its docstring follows one resume from start to end
start           take the lock, and load what the rules need
admission       put the run before the rule table
shown           which questions the caller has seen, for an answer without an id
graph           the events of one graph, top-level or subgraph
answering       gives that graph's tasks their answers
write_queue     stores that graph's writes, in order
run_lock        when the run releases the thread's lock
get_answer      tells a node about the answer that it has received
tool_calls      each call of a `ToolNode` runs once
reviewed_calls  and runs only as its reviewer decided
retries         retry policies around `@task`s and subgraphs
handoffs        a `Command.PARENT` beside a sibling's question
"""
