"""What runs in a call of an attached model. All of it is pickled with the model, as `hooks` says."""
