"""The layers as modules, and how one runs inside a fused function."""
