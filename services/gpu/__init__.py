"""The GPU server and its client. The same code serves every backend."""
