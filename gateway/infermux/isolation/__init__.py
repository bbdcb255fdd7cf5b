"""Running an in-process engine, unchanged, in a supervised child."""
