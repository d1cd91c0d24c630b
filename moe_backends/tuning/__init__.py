"""Tuned tables, and the autotuner that writes them."""
