"""Where weights come from: a path, the hub, or another program's store."""
