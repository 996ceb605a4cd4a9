"""Rates for the cost model, so that no test depends on timing."""

import wrapt

# Arithmetic a second, seconds for a launch, seconds for a small all-gather, gathered bytes a second.
LINKS = {"free": (1e9, 0.0, 0.0, 1e30), "dear": (1e9, 0.0, 1e3, 1.0)}


def fix(link):
    """From now on, in this process and its forks. A "free" link makes it divide whatever spreads unevenly."""

    def replace(rates):
        rates.measure = lambda *_: rates.Rates(*LINKS[link])

    wrapt.register_post_import_hook(replace, "vlm_tp_patch.encoder.rates")


def with_link(link, function, *args):
    if link:
        fix(link)
    return function(*args)
