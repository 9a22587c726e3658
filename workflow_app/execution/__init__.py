"""Replays a workflow over its history, and takes it one step further."""
