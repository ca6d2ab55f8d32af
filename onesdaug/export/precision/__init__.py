"""Lower precision for a checked graph: FP16 in `half`, and 8 bits in the other modules."""
