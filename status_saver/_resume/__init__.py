"""Who gets which answer. Everything here is pure.

Before the run, `rules` judges a `request` by the thread's `facts` and `history`, and refuses with
one of the `messages`. During the run, `delivery` gives each accepted answer to its task, and
`task_answers` to the call of `interrupt()` whose question is `matching`. The other modules each
serve one case: `overlap`, `unfinished`, `skipping`, `authorize` and `reviews`.
"""
