# One GPU.
model: Qwen/Qwen3-30B-A3B-FP8
moe-backend: moeb
