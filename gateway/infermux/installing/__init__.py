"""Installing prebuilt engines in infermux's own folder. Only CLI commands do this."""
