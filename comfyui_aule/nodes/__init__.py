"""The five nodes, and their widgets."""
