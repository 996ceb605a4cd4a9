"""Finds towers, layers and items, and tries each shortcut before it is taken."""
