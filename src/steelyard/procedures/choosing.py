"""From the `inference=` option of a fit to the procedure that it means."""

from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.excerpt import THINNED
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Roles, columns_of
from steelyard.models.contract import RESAMPLING
from steelyard.procedures.clusters.buckets import Bucketed
from steelyard.procedures.clusters.inference import Clustered
from steelyard.procedures.inference import Classical, Inference, Robust
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.coefficients import Resampled
from steelyard.procedures.thin import RobustWithThinTerms


def choose_inference(options: Options, roles: Roles, workspace: Workspace) -> Inference:
    name = options.inference
    if name == "none":
        return Inference(silent=True)
    if name == "classical":
        refuse_classical(roles)
        return Classical()
    if name == "buckets":
        return Bucketed(workspace, options.seed)
    if name == "robust":
        return Clustered(workspace, jackknife=False) if "cluster" in roles else Robust()
    thinned = THINNED in columns_of(roles.values())
    auto = Clustered(workspace, jackknife=True) if "cluster" in roles else RobustWithThinTerms(thinned)
    return Resampled(auto, roles, options, workspace) if name in RESAMPLING else auto


def refuse_classical(roles: Roles) -> None:
    if unmet := [role for role in ("cluster", "sampling_weights", "strata") if role in roles]:
        raise SteelyardError(f"Classical errors cannot allow for {unmet[0]}=. Use inference='auto' or 'robust'.")
