"""Runs layers on made-up inputs, to time them and to check them."""
