"""Train a LoRA adapter (Hu et al., 2021, arXiv:2106.09685) with mlx-lm's layers and loss.

The loop is ours because mlx-lm's saves neither the optimizer nor the place in the data, and so cannot resume.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.trainer import default_loss

from mlx_assay import __version__
from mlx_assay.adapters.data import Encoder, Example, batch_at, examples_sha256, padded, read_splits
from mlx_assay.adapters.mlx_layout import mlx_config, naming
from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.lora.files import ADAPTER_CONFIG, MLX_WEIGHTS
from mlx_assay.checkpoint.text import check_format, json_sha256, read_json, write_json
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.write.staging import staged
from mlx_assay.devices.mlx_checks import checks_to_train
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.disk import written_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice, progress
from mlx_assay.macos import awake, wired
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.models.registry import family_for, refuse_other_task

HISTORY = "training.json"
PLOT = "loss.png"
FORMAT = 1

_VALIDATIONS = 10
_SECONDS_BETWEEN_CHECKPOINTS = 30
_WARMUP_SHARE = 0.05
_MAX_GRADIENT_NORM = 1.0
_MAX_RANK = 1024


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    steps: int = 200
    batch_size: int = 4
    learning_rate: float = 2e-4
    rank: int = 8
    alpha: float | None = None
    """The update is scaled by `alpha / rank`. Twice the rank by default."""
    layers: int | None = None
    """How many of the last layers are adapted. All by default."""
    targets: Sequence[str] = ()
    max_length: int = 1024
    mask_prompt: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "learning_rate", "rank", "alpha", "layers"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} cannot be {value}. Give a number above 0.")
        if self.rank > _MAX_RANK or self.max_length < 2 or not 0 <= self.seed < 2**32:
            raise InputError(f"Give a --rank up to {_MAX_RANK}, a --max-length from 2, and a 32-bit --seed.")

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass
class History:
    """The losses of a run, as stored in `training.json` and drawn in `loss.png`."""

    fingerprint: str
    """Of the model, the examples and the settings."""
    training: list[float] = field(default_factory=list)
    """The loss of each step's batch, in nats a token."""
    validation: list[tuple[int, float]] = field(default_factory=list)
    """Steps taken, and the loss on the held-out examples then."""

    def write(self, folder: Path) -> None:
        from matplotlib.figure import Figure

        write_json(folder / HISTORY, {"format": FORMAT, **asdict(self)})
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            range(1, len(self.training) + 1), self.training, color="0.7", linewidth=1, label="training batch"
        )
        axes.plot(*zip(*self.validation, strict=True), marker="o", label="validation")
        axes.set(xlabel="Step", ylabel="Loss (nats a token)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(folder / PLOT, dpi=150)


def read_history(path: Path) -> History | None:
    values = read_json(path) if path.is_file() else {}
    check_format(values.get("format"), FORMAT, path)
    match values:
        case {"fingerprint": str(fingerprint), "training": list(training), "validation": list(validation)}:
            return History(fingerprint, training, validation)
    return None


@awake()
@wired()
def train_adapter(
    model: str | Path, data: Path, output: Path, validation: Path | None, settings: TrainingSettings
) -> History:
    checkpoint = open_checkpoint(model)
    refuse_other_task(checkpoint, "cannot be trained on text")
    encoder = Encoder(load_tokenizer(checkpoint.folder()), settings.max_length, settings.mask_prompt)
    examples, held_out = read_splits(data, validation, encoder)
    facts = [
        __version__,
        checkpoint.fingerprint(),
        asdict(settings),
        *map(examples_sha256, (examples, held_out)),
    ]
    fingerprint = json_sha256(facts)
    if (done := read_history(output / HISTORY)) and done.fingerprint == fingerprint:
        notice(f"{output} is up to date")
        return done

    with staged(output, fingerprint) as stage:
        network, modules = _adapted_model(checkpoint, settings)
        trainer = _Trainer(network, settings, stage.work / "checkpoint.safetensors", History(fingerprint))
        trainer.resume()
        trainer.run(examples, held_out)
        # Through a Python file, a full disk is an OSError.
        with (stage.folder / MLX_WEIGHTS).open("wb") as file:
            mx.save_safetensors(file, dict(tree_flatten(network.trainable_parameters())))
        role = family_for(checkpoint.config).role
        config = mlx_config(network, role, modules, settings.rank, settings.scale)
        write_json(stage.folder / ADAPTER_CONFIG, naming(checkpoint.source) | config)
        trainer.history.write(stage.folder)
    return trainer.history


def _adapted_model(checkpoint: Checkpoint, settings: TrainingSettings) -> tuple[nn.Module, list[str]]:
    """The frozen model with LoRA on its decoder's linear layers. Routers, experts and towers get none."""
    model = lazy_model(checkpoint)
    if not hasattr(model, "layers"):
        raise InputError(f"{checkpoint.source.id} is not a language model, so it cannot be trained on text.")
    choose_device(lambda: checks_to_train(model))
    if mx.default_device() == mx.cpu:
        model = expand_to_float32(model)
    role = family_for(checkpoint.config).role
    last = model.layers[-(settings.layers or 0) :]
    within = {id(module) for layer in last for module in layer.modules()}
    linear = {
        path: module
        for path, module in sorted(model.named_modules(), key=lambda item: item[0])
        if id(module) in within
        and isinstance(module, nn.Linear | nn.QuantizedLinear)
        and role(path) != "router"
    }
    endings = tuple(f".{target}" for target in settings.targets)
    for ending in endings:
        if not any(path.endswith(ending) for path in linear):
            names = sorted({path.rpartition(".")[2] for path in linear})
            raise InputError(
                f"--target {ending[1:]} matches no linear layer. Choose from {', '.join(names)}."
            )
    modules = [path for path in linear if path.endswith(endings or "")]
    model.freeze()
    mx.random.seed(settings.seed)
    adapted = [
        (path, LoRALinear.from_base(linear[path], settings.rank, scale=settings.scale)) for path in modules
    ]
    model.update_modules(tree_unflatten(adapted))
    mx.eval(model.parameters())
    return model, modules


class _Trainer:
    def __init__(
        self, model: nn.Module, settings: TrainingSettings, checkpoint: Path, history: History
    ) -> None:
        self.model, self.settings, self.checkpoint, self.history = model, settings, checkpoint, history
        self.optimizer = optimizers.Adam(settings.learning_rate, bias_correction=True)
        self.optimizer.init(model.trainable_parameters())

    def run(self, examples: Sequence[Example], held_out: Sequence[Example]) -> None:
        steps, done = self.settings.steps, len(self.history.training)
        if not self.history.validation:
            self._validate(held_out)
        saved_at = time.monotonic()
        with progress(f"Training on {len(examples):,} examples", steps - done) as advance:
            for step in range(done, steps):
                self._learn(step, batch_at(examples, step, self.settings.batch_size, self.settings.seed))
                validates = (step + 1) % math.ceil(steps / _VALIDATIONS) == 0 or step + 1 == steps
                if validates:
                    self._validate(held_out)
                if validates or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()
                advance(1)

    def _learn(self, step: int, batch: Sequence[Example]) -> None:
        self.model.train()
        arrays = map(mx.array, padded(batch))
        (loss, _), gradients = nn.value_and_grad(self.model, default_loss)(self.model, *arrays)
        self.optimizer.learning_rate = self._learning_rate(step)
        self.optimizer.update(self.model, optimizers.clip_grad_norm(gradients, _MAX_GRADIENT_NORM)[0])
        mx.eval(loss, self.model.trainable_parameters(), self.optimizer.state)
        self.history.training.append(_finite(loss.item(), step))

    def _learning_rate(self, step: int) -> float:
        """A linear warm-up, and a cosine down to a tenth."""
        steps = self.settings.steps
        warmed = min(1, (step + 1) / max(1, _WARMUP_SHARE * steps))
        return self.settings.learning_rate * warmed * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    def _validate(self, held_out: Sequence[Example]) -> None:
        self.model.eval()
        ordered, size = sorted(held_out, key=lambda example: len(example.ids)), self.settings.batch_size
        total = count = 0
        for start in range(0, len(ordered), size):
            loss, tokens = default_loss(self.model, *map(mx.array, padded(ordered[start : start + size])))
            total, count = total + loss.item() * tokens.item(), count + tokens.item()
        step = len(self.history.training)
        self.history.validation.append((step, _finite(total / count, step)))
        notice(f"Step {step}: validation loss {total / count:.4f}")

    def _save(self) -> None:
        state = {"model": self.model.trainable_parameters(), "optimizer": self.optimizer.state}
        metadata = {"history": json.dumps(asdict(self.history))}
        with written_whole(self.checkpoint) as partial, partial.open("wb") as file:
            mx.save_safetensors(file, dict(tree_flatten(state)), metadata)

    def resume(self) -> None:
        if not self.checkpoint.is_file():
            return
        arrays, metadata = mx.load(str(self.checkpoint), return_metadata=True)
        mx.eval(arrays)
        state = tree_unflatten(list(arrays.items()))
        self.model.update(state["model"])
        self.optimizer.state = state["optimizer"]
        self.history = History(**json.loads(metadata["history"]))
        notice(f"Going on from step {len(self.history.training)}")


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise InputError(
            f"The loss is {loss} at step {step}. Lower --learning-rate, or use a bfloat16 model."
        )
    return loss
