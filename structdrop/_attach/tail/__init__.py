"""Fuses a layer with the add and the ReLU in which its block ends."""
