"""The schedules, for trainers. Import `callbacks.lightning` or `callbacks.transformers`, as needed."""
