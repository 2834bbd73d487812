"""The only package that touches LangGraph's private API.

caller       who is calling the saver: a starting run, `get_state` or `update_state`
loop         one running graph, as plain facts and a few actions
hooks        turns that graph's loop into events, up to the run's end; start reading here
tasks        one task, its attempts, and its calls of `interrupt()`
background   the tasks that a loop runs in the background, until their writes have arrived
agents       the calls of a `ToolNode`, and LangChain's review middleware
finishing    finishing a task whose node returned just before a sibling failed
skip_tasks   leaving waiting tasks out of a resumed step
intercept    taking over a call of `update_state`
graphs       what a compiled graph's channels and nodes show
opaque       reading a checkpoint without deserializing the app's objects
versions     whether the installed release still has the private names that we use

Every hook is an attribute of one loop object or one task. So nothing outlives the run, and no class
or module of LangGraph is patched.
"""
