"""Other programs that make the same pictures, driven as their users drive them."""
