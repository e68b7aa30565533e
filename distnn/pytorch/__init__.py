"""Trains PyTorch modules and losses with distnn's trainers. Only `module` can be imported without PyTorch."""
