"""Every call that differs between operating systems. Imports nothing else of ours."""
