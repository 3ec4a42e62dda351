"""What runs inside a rank. Outside it, only the probe of `lessons` imports torch."""
