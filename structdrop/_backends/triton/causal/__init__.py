"""ProbDropBlock's causal form: `rows` for `Tokens` and `AttentionMap`, and `signals` for "NCL"."""
