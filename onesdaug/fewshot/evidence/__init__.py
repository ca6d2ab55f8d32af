"""What a head knows beside its examples: names, light views, unlabelled images and copies."""
