"""What stands in for a GPU, for the tests and the benchmarks. CONTRIBUTING.md says what each can show.

`offline` compiles the GPU kernels and counts their instructions. `ptx` runs Triton's as compiled, on the CPU.
`shim` runs the CUDA kernels' source there.
"""
