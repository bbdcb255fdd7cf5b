"""What can be served: names, variants, and the weights and the engine of each."""
