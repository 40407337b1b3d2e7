"""Plain records, and the definition of attention. Nothing here knows of a kernel."""
