"""Python that branches and loops on tensor values.

The support files form four layers, each of which imports only the ones before it:

1. Syntax: `_source` finds a function's text, `_liveness` and `_rewrite` put markers around its control flow.
2. Bookkeeping: `_graph`, `_logic`, `_structure`, `_state`, `_symbols` and `_region` trace and undo an arm.
3. Lowering: `_branch` and `_loop` emit the operators, helped by `_subgraph`, `_crossing`, `_predication`,
   `_raising`, `_aliases` and `_gradients`. `_finish` completes the graph.
4. Tracing: `_markers` and `_sequences` give the markers their meaning, and `_session` installs it all.
"""
