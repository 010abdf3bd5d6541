"""The `coe` commands, and the same from Python through `Run`. Installed as `coe_experiments`."""

from bridge.errors import UnsupportedArchitectureError
from bridge.jax_classifier import JaxClassifier

from .language.custom import CustomBackend
from .language.endpoint.backend import Endpoint
from .language.errors import BackendError, ItemError
from .language.local.backend import LocalBackend
from .language.protocols import Captioner, Describer, Filter, Judge, Narrator, Verdict
from .pipelines.audit.findings import Answer, Audit
from .pipelines.audit.repair import Repair, RepairFailedError
from .pipelines.chain.atlas import Atlas
from .pipelines.concepts.named import ConceptFit
from .pipelines.explanation import Explanation
from .reports.export import export_site
from .reports.writers import write_atlas, write_audit, write_explanations, write_report
from .running.run import Run
from .samples import flawed

__all__ = [
    "Answer",
    "Atlas",
    "Audit",
    "BackendError",
    "Captioner",
    "ConceptFit",
    "CustomBackend",
    "Describer",
    "Endpoint",
    "Explanation",
    "Filter",
    "ItemError",
    "JaxClassifier",
    "Judge",
    "LocalBackend",
    "Narrator",
    "Repair",
    "RepairFailedError",
    "Run",
    "UnsupportedArchitectureError",
    "Verdict",
    "export_site",
    "flawed",
    "write_atlas",
    "write_audit",
    "write_explanations",
    "write_report",
]
