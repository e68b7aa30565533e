"""What a few rows show on the driver, before any task starts."""
