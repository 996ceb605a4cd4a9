"""Counts the work of every Python that has this folder on its path; see work.py."""

import wrapt

wrapt.register_post_import_hook(lambda _: __import__("work").count(), "torch")
