"""From the `inference=` option to the procedure that it means."""

from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Roles
from steelyard.procedures.clusters.inference import Clustered
from steelyard.procedures.inference import Classical, Inference, Robust
from steelyard.procedures.thin import RobustWithThinTerms


def choose_inference(name: str, roles: Roles, workspace: Workspace) -> Inference:
    if name == "none":
        return Inference()
    if name == "classical":
        if unmet := [role for role in ("cluster", "sampling_weights") if role in roles]:
            raise SteelyardError(f"Classical errors cannot allow for {unmet[0]}=. Use inference='auto' or 'robust'.")
        return Classical()
    if "cluster" in roles:
        return Clustered(workspace, jackknife=name == "auto")
    return RobustWithThinTerms() if name == "auto" else Robust()
