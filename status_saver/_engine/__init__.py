"""The only code that touches the private objects of a run.

It turns a run's loop into plain facts and applies what the rules return. Every hook is an attribute
of that one loop or of its tasks, so nothing outlives the run and no class or module is patched.
"""
