# Eight GPUs, each with 32 whole experts.
model: deepseek-ai/DeepSeek-V3
moe-backend: moeb
tensor-parallel-size: 8
enable-expert-parallel: true
