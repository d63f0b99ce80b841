"""Which of PEFT's methods and settings can be followed, and why the others cannot."""

from typing import Literal

from mlx_assay.checkpoint.text import Config
from mlx_assay.errors import InputError

Start = Literal["pissa", "olora"]
"""An initialization that takes a part out of the base weight, which the weight alone determines."""

_MERGE_IN_PEFT = "Merge it in PEFT, and convert the result."
_RUN_IN_PEFT = "No weights can hold that. Run it in PEFT, or train a plain LoRA adapter."
_AS_PLAIN_LORA = "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion."

_PROMPTING = (
    *("ADAPTION_PROMPT", "CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING"),
    *("PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"),
)
# Under each of these PEFT computes something other than `W + scale · B A`.
_OTHER_ARITHMETIC = {
    "alora_invocation_tokens": f"and so acts on some tokens only. {_RUN_IN_PEFT}",
    "arrow_config": f"and so chooses an update for each token. {_RUN_IN_PEFT}",
    "use_qalora": "which is not supported, and which PEFT cannot merge. Train a plain LoRA adapter.",
    **dict.fromkeys(
        ("kasa_config", "layer_replication", "use_bdlora"), f"which is not supported. {_MERGE_IN_PEFT}"
    ),
}
_PLAIN_INITS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# By how the name begins.
_LOST_INITS = {
    "pissa_niter_": f"by a randomized SVD, whose draw is not saved. {_AS_PLAIN_LORA}",
    **dict.fromkeys(
        ("corda", "astra", "lora_ga"), f"according to data that the adapter does not hold. {_AS_PLAIN_LORA}"
    ),
    "loftq": f"by quantizing them, and the adapter does not hold the result. {_MERGE_IN_PEFT}",
}


def require_followable(config: Config) -> None:
    method = str(config.get("peft_type", "LORA")).upper()
    if method in _PROMPTING:
        raise InputError(f"This adapter is {method}, and so adds learned tokens to the input. {_RUN_IN_PEFT}")
    if method not in ("LORA", "IA3"):
        raise InputError(f"This adapter is {method}, and only LoRA and IA3 are supported. {_MERGE_IN_PEFT}")
    if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise InputError(
            f"This adapter makes its model a classifier or a reward model (task_type {config['task_type']}), "
            "which predicts no text. If it is a reranker, merge it in PEFT and convert the result."
        )
    for key, why in _OTHER_ARITHMETIC.items():
        if config.get(key):
            raise InputError(f"The adapter uses {key}, {why}")


def is_ia3(config: Config) -> bool:
    return str(config.get("peft_type")).upper() == "IA3"


def start_of(config: Config) -> Start | None:
    """What PEFT takes out of each base weight, in training and again whenever it loads the adapter."""
    init = str(config.get("init_lora_weights")).lower()
    if init in _PLAIN_INITS:
        return None
    if init in ("pissa", "olora"):
        return "pissa" if init == "pissa" else "olora"
    for beginning, how in _LOST_INITS.items():
        if init.startswith(beginning):
            raise InputError(f"With init_lora_weights={init}, training first changed the base weights {how}")
    raise InputError(
        f"init_lora_weights={init} is unknown, and may change the base weights. {_MERGE_IN_PEFT}"
    )
