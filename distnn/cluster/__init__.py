"""Training on several processes, with recovery from failures. It knows an engine such as Spark only as a `Backend`."""
