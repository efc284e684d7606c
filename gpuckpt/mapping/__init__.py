"""Decides, by rules, which stored tensor goes where, and finds every problem beforehand."""
