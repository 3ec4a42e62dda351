"""What ranks tell each other about their calls, before the back end sees any."""
