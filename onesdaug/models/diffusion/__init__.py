"""A Stable Diffusion checkpoint: its family, its noise schedule, and its files in either layout."""
