"""Writes and reads stored models and weights. A new stored format builds on `envelope`."""
