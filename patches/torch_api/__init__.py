"""Parts of torch's own API that work eagerly and stop a whole-graph compile."""
