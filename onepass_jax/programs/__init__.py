"""Reads traced code: a flat `program`, the `facts` of its outputs, and its `switches`."""
