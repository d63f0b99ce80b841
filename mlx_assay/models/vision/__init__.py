"""Images, the inputs made from them, and the vision-language models that mlx-vlm defines."""
