"""The devices, and the instances on them: opening, measuring and replacing."""
