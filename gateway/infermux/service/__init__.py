"""The gateway as a whole, without HTTP: its parts joined, its upkeep, and its reports."""
