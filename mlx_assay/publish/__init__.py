"""Publishing to the Hub, behind the parity gate."""

from mlx_assay.publish.api import Publication, publish

__all__ = ["Publication", "publish"]
