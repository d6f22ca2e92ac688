"""Comparing stored values with today's, which may have gained fields."""

import json


def find_losses(expected, actual, path=""):
    """List each value in `expected` that `actual` lacks or has changed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        losses = [f"{path}.{name} is missing" for name in expected if name not in actual]
        children = [(expected[name], actual[name], name) for name in expected if name in actual]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        if all(isinstance(item, str) for item in expected + actual):  # a set encodes in any order
            expected, actual = sorted(expected), sorted(actual)
        losses, children = [], zip(expected, actual, range(len(actual)), strict=True)
    else:
        return [] if expected == actual else [f"{path}: expected {expected!r}, got {actual!r}"]
    return losses + [
        loss for old, new, name in children for loss in find_losses(old, new, f"{path}.{name}")
    ]


def omit_fields(value, *names):
    return {name: item for name, item in value.items() if name not in names}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
