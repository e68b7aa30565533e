"""The backend for a classic Spark session, in which rows and replicas are RDDs."""
