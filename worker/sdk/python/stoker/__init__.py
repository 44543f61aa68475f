"""Named regions of memory that outlive the process, and snapshots that leave them out.

Outside Stoker every call still works: regions are private to the process, and no snapshot is ever taken.
`stoker.torch` puts tensors and modules into regions.
"""

from stoker._connection import Fault, report_fault, supervised
from stoker._native import BadInputError, Error
from stoker._region import Region
from stoker._snapshots import after_restore, before_snapshot, using_regions, warm

__all__ = [
    "BadInputError",
    "Error",
    "Fault",
    "Region",
    "after_restore",
    "before_snapshot",
    "report_fault",
    "supervised",
    "using_regions",
    "warm",
]
