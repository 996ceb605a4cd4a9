"""Counts the work of every Python that has this folder on its path, at fixed rates; see work.py."""

import os

import fixed_rates
import wrapt

fixed_rates.fix(os.environ.get("LINK", "dear"))
wrapt.register_post_import_hook(lambda _: __import__("work").count(), "torch")
