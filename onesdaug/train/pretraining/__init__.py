"""Training a ConvNet or a ResNet-12 on base classes: as a classifier, and then on episodes."""
