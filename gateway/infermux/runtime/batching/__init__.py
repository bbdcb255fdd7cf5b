"""Continuous batching, prefix caching and speculative decoding, for engines that give logits."""
