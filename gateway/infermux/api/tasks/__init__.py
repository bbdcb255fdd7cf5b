"""Embeddings, reranking and transcription."""
