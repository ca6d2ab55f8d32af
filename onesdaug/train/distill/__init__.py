"""Teaching an encoder to give a bundle's merged features, from unlabelled images."""
