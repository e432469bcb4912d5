"""Trainer callbacks that run the schedules. Import `callbacks.lightning` or `callbacks.transformers`."""
