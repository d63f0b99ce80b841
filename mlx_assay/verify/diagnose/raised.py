"""Decide whether a folder is to blame when the model's definition raises during a run."""

from collections.abc import Callable
from functools import partial

from mlx_assay.log import logger
from mlx_assay.verify.diagnose.config import config_cause
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.streamed import Read, StreamedModel


def blame_folder(
    pair: ModelPair, read: Read, error: DefinitionError, attempt: Callable[[StreamedModel], object]
) -> Finding:
    """The folder's fault, if `attempt` raises with its config or tensors and not with the source's.

    `attempt` repeats the call that raised `error`, and `read` gives the folder's weights.
    If the folder is not to blame, `error` is raised again, and the check ends as an `error`.
    """

    def runs(runner: StreamedModel) -> bool:
        try:
            runner.run([partial(attempt, runner)])
        except DefinitionError:
            logger.debug("The model raised:", exc_info=True)
            return False
        return True

    if not runs(pair.control()) or runs(pair.runner(read)):
        raise error
    what = f"The model raises when it is run ({error})."
    if not runs(pair.twin()) and (cause := config_cause(pair, lambda config: runs(pair.twin(config)))):
        return failed("config.json", "config", f"{cause} {what}")
    return failed("model", "run", what)
