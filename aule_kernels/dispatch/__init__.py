"""From a checked call to the kernel that runs it: routing, trials, fallback, autograd and compiled graphs."""
