"""What lies beneath Aule: this computer, other processes, and torch's private names."""
