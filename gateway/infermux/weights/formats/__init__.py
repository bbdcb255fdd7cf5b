"""Which files make up a model, whether they are whole, and what they say of it."""
