"""Label hallucination (Jian and Torresani): fine-tuning an encoder for one episode."""
