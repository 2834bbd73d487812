"""The only code that knows LangGraph's private names.

`loop` is the adapter that the rest of the package sees: facts about one running graph. `hooks`
turns that graph's loop into events. Every hook is an attribute of that one loop or of its tasks, so
nothing outlives the run, and no class or module is patched.
"""
