"""The general kernels, for planes of any size, order and dtype. The other kernels build on their steps."""
