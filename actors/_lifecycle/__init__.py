"""Shutting devices down: on request, on a signal and at exit."""
