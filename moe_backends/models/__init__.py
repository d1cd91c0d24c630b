"""Reads a MoE layer's configuration and weights from a model's files."""
