"""Aule's calls in torch's graphs: autograd, and the ops that a compiler or a tracer sees."""
