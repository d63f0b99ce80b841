import torch

from mlx_assay.upstream.torch_storage import checkpoint_offset


def test_pytorch_notes_where_each_storage_lies(tmp_path):
    state = {"a": torch.arange(5.0), "b": torch.arange(7.0) + 100}
    torch.save(state, tmp_path / "model.bin")
    content = (tmp_path / "model.bin").read_bytes()
    for name, tensor in torch.load(tmp_path / "model.bin", map_location="meta", weights_only=True).items():
        start = checkpoint_offset(tensor.untyped_storage())
        assert start is not None and content[start : start + tensor.nbytes] == state[name].numpy().tobytes()
