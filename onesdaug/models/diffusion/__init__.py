"""The models that generate views: Stable Diffusion, its IP-Adapter, and any LoRA or other VAE."""
