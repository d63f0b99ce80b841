"""Make transformers refuse a checkpoint's code, even where a caller says that it is trusted.

Many of mlx-vlm's processors pass `trust_remote_code=True`, whatever their own caller asked for.
"""

from typing import Any, NoReturn

from transformers import dynamic_module_utils


def forbid_remote_code() -> None:
    """For the rest of the process. Call it before the auto classes are imported, which copy these names."""
    resolve = dynamic_module_utils.resolve_trust_remote_code

    def distrust(trust_remote_code: Any, *args: Any, **kwargs: Any) -> bool:
        return resolve(False, *args, **kwargs)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError("It needs the checkpoint's own code. Read that code, then add --trust-remote-code")

    vars(dynamic_module_utils).update(
        resolve_trust_remote_code=distrust, get_cached_module_file=refuse, get_class_in_module=refuse
    )
