"""What runs the arithmetic."""
