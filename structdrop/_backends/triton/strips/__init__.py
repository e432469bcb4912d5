"""The tuned kernels for maps, from NVIDIA's sm_80 on. A program keeps a strip of planes in shared memory.

They are written as CUDA is: every value is one thread's own scalar, and threads may branch apart. Triton's
tensors cannot say where data lies, and keep a 16-bit element in a whole register.
"""
