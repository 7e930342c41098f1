"""A structured signal, from noisy copies of it, by projecting their mean on a convex set."""
