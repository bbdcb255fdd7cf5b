"""From a `source` in the config to checked weights on this machine."""
