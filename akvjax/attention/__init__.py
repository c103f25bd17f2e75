"""Segment-batch attention: one plan, three back ends."""
