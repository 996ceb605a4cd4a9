"""What a patch is, when it applies and how it is undone. Needs the standard library and wrapt only."""
