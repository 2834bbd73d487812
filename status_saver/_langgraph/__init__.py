"""The only package that touches LangGraph's private API.

caller       who is calling the saver: a starting run, `get_state` or `update_state`
loop         one running graph, as plain facts and a few actions
hooks        turns that graph's loop into events; start reading here
tasks        one task, and its calls of `interrupt()`
tool_node    the calls of a `ToolNode`
middleware   LangChain's review middleware
pauses       where a task's pause came from
attempts     the attempts of a task that has a retry policy
background   waiting for tasks that LangGraph would leave behind
finishing    finishing a task whose node returned just before a sibling failed
skip_tasks   leaving waiting tasks out of a resumed step
run_end      the moment when a run is over, on every way out
intercept    taking over a call of `update_state`
graphs       what a compiled graph's channels and nodes show
opaque       reading a checkpoint without deserializing the app's objects
versions     whether the installed release still has the private names that we use

Every hook is an attribute of one loop object or one task. So nothing outlives the run, and no class
or module of LangGraph is patched.
"""
