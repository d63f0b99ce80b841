"""Phi-3-Vision from transformers' CLIP and Phi-3, so that Microsoft's remote code need not run."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM

from mlx_assay.checkpoint import Config


class TorchImageEmbedding(nn.Module):
    def __init__(self, tower: CLIPVisionConfig, hidden: int) -> None:
        super().__init__()
        self.tile, self.patches = tower.image_size, tower.image_size // tower.patch_size
        merged = 4 * tower.hidden_size
        self.img_processor = CLIPVisionModel(tower)
        self.glb_GN = nn.Parameter(torch.zeros(1, 1, merged))
        self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, merged))
        self.img_projection = nn.Sequential(nn.Linear(merged, hidden), nn.GELU(), nn.Linear(hidden, hidden))

    def forward(self, pixel_values: torch.Tensor, image_sizes: torch.Tensor) -> torch.Tensor:
        """`[images, views, 3, tile, tile]` to `[all their tokens, hidden]`."""
        tokens = []
        for views, (height, width) in zip(pixel_values, image_sizes.tolist(), strict=True):
            rows, columns = height // self.tile, width // self.tile
            states = self.img_processor(views[: 1 + rows * columns], output_hidden_states=True).hidden_states
            whole, *tiles = states[-2][:, 1:].unflatten(1, (self.patches, self.patches))
            strips = [torch.cat(tiles[row * columns : (row + 1) * columns], dim=1) for row in range(rows)]
            tokens += [self._lines(torch.cat(strips)), self.glb_GN[0], self._lines(whole)]
        return self.img_projection(torch.cat(tokens))

    def _lines(self, grid: torch.Tensor) -> torch.Tensor:
        """`[height, width, channels]` to a token for each 2 × 2 block, and a separator after each row."""
        blocks = torch.cat([grid[down::2, across::2] for down in (0, 1) for across in (0, 1)], dim=-1)
        return torch.cat([part for row in blocks for part in (row, self.sub_GN[0, 0])])


class TorchPhi3V(Phi3ForCausalLM):
    def __init__(self, config: Phi3Config, tower: CLIPVisionConfig) -> None:
        super().__init__(config)
        self.model.vision_embed_tokens = TorchImageEmbedding(tower, config.hidden_size)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        image_sizes: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        if input_ids is None or pixel_values is None:
            return super().forward(input_ids, **options)
        embeddings = self.model.embed_tokens(input_ids.clamp(min=0)).clone()
        embeddings[input_ids < 0] = self.model.vision_embed_tokens(pixel_values, image_sizes)
        return super().forward(inputs_embeds=embeddings, **options)


def build_phi3_v(config: Config, tower: Config) -> TorchPhi3V:
    dropped = ("model_type", "auto_map", "_attn_implementation", "quantization_config", "vision_config")
    values = {key: value for key, value in config.items() if key not in dropped} | {"pad_token_id": None}
    return TorchPhi3V(Phi3Config.from_dict(copy.deepcopy(values)), CLIPVisionConfig(**tower))
