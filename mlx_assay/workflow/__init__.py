"""From a source to a published folder: the only place where the steps are joined.

`make_folder` takes one folder through them: plan, check a merge against PEFT, write, verify, profile the KV
cache, publish. `make_sets` does that for each variant of each source, and compares the results.

Each step imports its package when it runs, so an unverified conversion loads neither PyTorch nor pydantic.
"""

from mlx_assay.workflow.folder import MadeFolder, make_folder
from mlx_assay.workflow.sets import MadeSet, make_sets
from mlx_assay.workflow.spec import Destination, FolderSpec

__all__ = ["Destination", "FolderSpec", "MadeFolder", "MadeSet", "make_folder", "make_sets"]
