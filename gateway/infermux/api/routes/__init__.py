"""The app's routes."""
