"""Writes and reads stored models and weights."""
