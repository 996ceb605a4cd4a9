"""Validates each optimization before it is used, and notices when the model changes afterwards."""
