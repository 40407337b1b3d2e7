"""Other libraries' attention, on Aule. Each library is imported on first use."""
