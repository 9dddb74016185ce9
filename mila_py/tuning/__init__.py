"""Timing calls, and measuring what the machine can do at best."""
