"""The `Sequential` and `Model` containers, and training that resumes after a kill."""
