"""A config whose text model may have a section of its own, as a vision model's does."""

from mlx_assay.checkpoint.text import Config


def text_section(config: Config) -> Config:
    """The text model's settings, with those of the whole model where it has none."""
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config


def with_setting(config: Config, key: str, value: object) -> Config:
    """In both places, since runtimes differ in which they read."""
    text = config.get("text_config")
    return config | {key: value} | ({"text_config": text | {key: value}} if isinstance(text, dict) else {})
