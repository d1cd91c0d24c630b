# Two GPUs, and one named backend for every batch size.
model: mistralai/Mixtral-8x7B-Instruct-v0.1
moe-backend: moeb_cutlass
tensor-parallel-size: 2
