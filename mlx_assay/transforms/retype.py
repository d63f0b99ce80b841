"""Write a model as another `model_type`, whose definition in mlx-lm computes the source's function.

Each function takes a config with transformers' defaults. What is particular to the source is in its own file
under `models/stock/`.
"""

from mlx_assay.checkpoint import Config
from mlx_assay.transforms.moves import Join, Move, Rename, ZeroBias
from mlx_assay.transforms.transform import Transform

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "rms_norm_eps"),
)
OTHER_YARN = "deepseek_yarn"
"""mlx-lm's second name for YaRN."""
_QKV = ("q_proj", "k_proj", "v_proj")


def head_dim(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def as_llama(config: Config, settings: Config, *moves: Move, qkv_bias: bool = False) -> Transform:
    """`qkv_bias` is for a source whose queries, keys and values have a bias, and whose output has none."""
    settings = {"attention_bias": qkv_bias} | settings
    return _retyped(config, "llama", settings, (*moves, ZeroBias("o_proj")) if qkv_bias else moves)


def as_laguna(config: Config, settings: Config, *moves: Move) -> Transform:
    """Qwen3's attention, with a window in some layers."""
    bias = bool(config.get("attention_bias"))
    fixed = {"gating": False, "qkv_bias": bias, "attention_bias": bias, "partial_rotary_factor": 1.0}
    return _retyped(config, "laguna", fixed | _rope_by_layer(config) | settings, moves, "rope_scaling")


def as_mellum(config: Config, settings: Config) -> Transform:
    """Qwen3-MoE, with RoPE scaling."""
    return _retyped(config, "mellum", _rope_by_layer(config) | settings, (), "rope_scaling")


def as_bailing_moe(
    config: Config, settings: Config, *moves: Move, rope_traditional: bool = False, needs: str = ""
) -> Transform | None:
    """Softmax routing, with RoPE scaling and a bias on the choice. Its projections are fused."""
    size, heads = head_dim(config), config["num_attention_heads"]
    # It has no head size of its own, and does not normalize the weight of a single expert.
    if size * heads != config["hidden_size"] or settings["num_experts_per_tok"] < 2:
        return None
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("rope_type", "default")
    if kind not in ("default", "linear", "yarn") or config["hidden_act"] != "silu":
        return None
    if kind == "yarn":
        # Under its usual name, transformers cannot load the tokenizer of a type that it does not know.
        settings = settings | {"rope_scaling": scaling | dict.fromkeys(("type", "rope_type"), OTHER_YARN)}
    kv_heads = config.get("num_key_value_heads") or heads
    rows = (heads * size, kv_heads * size, kv_heads * size)
    renames = {
        "o_proj": "dense",
        "self_attn": "attention",
        "embed_tokens": "word_embeddings",
        "mlp.gate.weight": "mlp.gate.gate_proj.weight",
    }
    moves += (
        Join("query_key_value", _QKV, rows, _QKV[:2] if rope_traditional else (), size),
        *(Rename(*names) for names in renames.items()),
    )
    routing = {"score_function": "softmax", "norm_topk_prob": True, "n_group": 1, "topk_group": 1}
    return _retyped(config, "bailing_moe", routing | settings, moves, needs=needs)


def _rope_by_layer(config: Config) -> Config:
    rope = (config.get("rope_scaling") or {"rope_type": "default"}) | {"rope_theta": config["rope_theta"]}
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": rope}}


def _retyped(
    config: Config, model_type: str, settings: Config, moves: tuple[Move, ...], *dropped: str, needs: str = ""
) -> Transform:
    # The two types' defaults differ, so every size is written out.
    sizes = {key: config[key] for key in _SIZES} | {
        "head_dim": head_dim(config),
        "num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
    }
    settings = {"model_type": model_type} | sizes | settings
    stale = ("auto_map", "rope_parameters", "partial_rotary_factor", *dropped)
    words = f"The folder is written as {model_type}, whose code in mlx-lm computes this model's function."
    unset = tuple(key for key in stale if key not in settings)
    return Transform(f"as-{model_type}", words, settings, unset, moves, needs)
