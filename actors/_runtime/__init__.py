"""A device's services, and the threads and locks that run their calls."""
