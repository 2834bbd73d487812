"""The only code that touches LangGraph's private objects.

It turns a run's loop into plain facts and applies what the rules return. Every hook is an attribute
of that one loop or of its tasks, so nothing outlives the run and no class or module is patched.
"""
