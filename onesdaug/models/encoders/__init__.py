"""The models that turn an image into features, in each form in which they are published."""
