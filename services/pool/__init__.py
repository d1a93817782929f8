"""Jobs over many devices.

`_schedule` and `_quarantine` decide, and know no thread. `_lifecycle` is what every pool's
dispatcher shares. `_local` runs jobs on this machine and `_dask` on a cluster, both through
`_executors`. `_fresh` is `_local` with new processes for every job. `_isolation` chooses.
"""

from ._pool import Pool
from ._results import JobFailure, Results
from ._stats import DeviceReport, PoolStats

__all__ = ["DeviceReport", "JobFailure", "Pool", "PoolStats", "Results"]
