"""Baton's benchmark: its workloads, and Baton and its peers running them."""
