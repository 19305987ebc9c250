"""Hosts, devices, and the iterators that put batches on them."""
