"""The log, and typed records of what ran. Needs the standard library only."""
