"""The operations other than generating text, each with its route."""
