"""Jobs on the machines of a Dask cluster. Dask finds the workers and carries every message.

The pool schedules as it does on one machine. For each worker it has a `Link`, and the worker has a
`Session` (in `services/worker/`): a job pool of its own, which runs each job where it is told.
"""
