"""The one sampler, and the grids and files of sample.py."""
