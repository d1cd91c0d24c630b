"""Serves Granite through real vLLM engines, and holds them against transformers in float32."""
