"""LoRA adapters: convert them between PEFT and mlx-lm, merge, apply and train them."""
