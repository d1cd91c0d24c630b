"""Keeps `vllm serve` under a mixed load for minutes, on 127.0.0.1."""
