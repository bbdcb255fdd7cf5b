"""Images and audio: one policy for where they come from, and clean bytes for every engine."""
