"""The back ends. None imports another, and each loads its libraries on first use."""
