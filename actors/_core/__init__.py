"""Calls, waits and callbacks. Nothing here knows of devices or services."""
