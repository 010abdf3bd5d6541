"""The `coe` commands, and their pages for use from Python. Installed as `coe_experiments`."""

from .reports.atlas import write_atlas
from .reports.explanations import write_explanations
from .reports.fit import write_report

__all__ = ["write_atlas", "write_explanations", "write_report"]
