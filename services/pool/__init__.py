"""Jobs over many devices.

`_schedule` and `_quarantine` decide, and know no thread. `_dispatcher` is a pool's life; `_local` runs its
jobs on this machine, at the `_sites`, and `_dask` hands them to a cluster.
"""

from ._pool import Pool
from ._results import JobFailure, Results
from ._stats import DeviceReport, PoolStats

__all__ = ["DeviceReport", "JobFailure", "Pool", "PoolStats", "Results"]
