"""What every daemon needs, whatever its job."""
