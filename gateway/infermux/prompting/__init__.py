"""From a request to tokens and back: shared by every engine that works on tokens."""
