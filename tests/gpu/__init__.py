"""Trainers and shards on GPUs: real ones where there are any, and the stand-in."""
