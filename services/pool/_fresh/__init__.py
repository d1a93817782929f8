"""`isolation="job"`: the local dispatcher, with new processes for every attempt."""
