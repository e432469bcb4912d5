"""ProbDropBlock's causal forms: `rows` for the per-token form, and `signals` for "NCL"."""
