"""Python that branches and loops on tensor values.

`_remedy` decides what to convert after a failed compile. The other support files form four layers:

1. Syntax: `_source` finds a function's text, and `_rewrite` puts markers around its control flow.
2. Tracing: `_session` hooks Dynamo for one attempt. `_markers`, `_subscripts` and `_iteration` give the
   markers their meaning, by running a `_span` of the frame once for each arm. `_unwinding` follows a `raise`.
3. Bookkeeping: `_region` traces an arm into a subgraph, and undoes what it did to the Python `_state`.
   `_questions` answers Python's questions about a joined value, from what `_joined`, `_layouts` and
   `_tracking` have noted.
4. Lowering: `_branch` and `_loop` emit the operators. `_raising`, `_writes`, `_aliases`, `_gradients`,
   `_symbols` and `_undecided` each keep one thing exact that those would lose. `_finish` completes the graph
   and plans the `_epilogue`, which with `_reach` and `_hooks` does what depends on the path that a run took.
"""
