# Eight GPUs, each with an eighth of every expert.
model: Qwen/Qwen3-235B-A22B
moe-backend: moeb
tensor-parallel-size: 8
