"""From a kernel's description to its launch: cards, the compiler and the driver."""
