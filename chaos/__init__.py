"""Breaks real fits, and checks that they end with the bits of undisturbed ones. Linux only."""
